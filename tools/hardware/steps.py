"""The steps of the hardware check, in order. Each is a selection of tests or a run of the benchmark."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..measuring.results import CHECKOUT, BadInput

TUNING_CANDIDATES = 4
REHEARSED_MEASUREMENTS = 8  # of each benchmark step
_HARDWARE_TESTS = "tests/tools/hardware"
# These look at the build machine: one needs the nvdisasm wheel, and the other sees how a rehearsal hides the DSL.
_LEFT_OUT = ("free_of_local_memory", "imports_neither_torch_nor_the_dsl")
# cuda.bindings probes for entry points that the driver may lack, which the sanitizer would count as errors.
SANITIZER = ("compute-sanitizer", "--tool", "memcheck", "--report-api-errors", "no", "--error-exitcode", "9")


@dataclass(frozen=True)
class Tests:
    name: str
    selection: tuple[str, ...]
    timeout: int  # seconds on a GPU, for the step
    patience: int = 60  # and for one test
    workers: int = 8  # most of a test's time goes to its float64 reference on the CPU
    sanitized: bool = False

    @property
    def least_seconds(self) -> int:
        """That are worth starting with: tests that are cut short start again from the first."""
        return self.timeout // 2

    def command(self, workers: int) -> list[str]:
        """Even one worker is a gain over none, since xdist replaces it when a fault ends it."""
        plugins = ["-p", "tools.hardware.watchdog", "-p", "no:cacheprovider"]
        if workers and importlib.util.find_spec("xdist"):
            plugins += ["-p", "xdist.plugin", "-n", str(workers), "--max-worker-restart", "8"]
        selection = ["-k", " and ".join(f"not {name}" for name in _LEFT_OUT), *self.selection]
        return [sys.executable, "-m", "pytest", "-q", "--tb=short", "--no-summary", *plugins, *selection]


@dataclass(frozen=True)
class Timings:
    name: str
    variants: str
    timeout: int
    limit: int | None = None
    least_seconds: int = 45

    def measurements(self, rehearsal: bool) -> int | None:
        return REHEARSED_MEASUREMENTS if rehearsal else self.limit


Step = Tests | Timings

_LAYER_VARIANTS = "bare,fused,forward_backward,nchw,tf32,fragments2,fragments1"
STEPS: tuple[Step, ...] = (
    Tests("smoke", (f"{_HARDWARE_TESTS}/test_smoke.py",), 150, workers=1),
    Tests("kernels", ("tests/kernels",), 240),
    Tests("cases", ("tests/test_cases.py",), 180),
    Tests("functions", tuple(f"tests/ops/test_{name}.py" for name in ("functions", "autograd", "epilogues")), 180),
    Tests("streams", (f"{_HARDWARE_TESTS}/test_streams.py", "tests/tuning/test_timer.py"), 120, workers=1),
    Tests(
        "sanitizer",
        (
            f"{_HARDWARE_TESTS}/test_smoke.py",
            "tests/kernels/test_gemm.py::test_phases_of_unequal_length_share_one_launch",
            "tests/kernels/test_gemm.py::test_swapped_operands",
            "tests/test_cases.py::test_other_types_sample",
        ),
        180,
        patience=120,
        workers=0,
        sanitized=True,
    ),
    Timings("top-layers", _LAYER_VARIANTS, 240, limit=50),
    Tests("huge", (f"{_HARDWARE_TESTS}/test_huge.py",), 240, workers=1),
    Timings("models", "model", 450, least_seconds=200),
    Timings("all-layers", _LAYER_VARIANTS, 3600),
)


def steps_named(names: str | None) -> list[Step]:
    wanted = [step.name for step in STEPS] if names is None else [name.strip().lower() for name in names.split(",")]
    if unknown := set(wanted) - {step.name for step in STEPS}:
        raise BadInput(f"unknown step {min(unknown)!r}; choose from {', '.join(step.name for step in STEPS)}")
    return [step for step in STEPS if step.name in wanted]


def environment(registry: Path, *, jit: bool, gpu: bool, first_on_path: Sequence[Path] = ()) -> dict[str, str]:
    """For a step's process, which finds the package in the checkout."""
    path = [*first_on_path, CHECKOUT, *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        **os.environ,
        **({} if gpu else {"CUDA_VISIBLE_DEVICES": ""}),
        "CUTE_KERNELS_REGISTRY": str(registry),
        "CUTE_KERNELS_JIT": str(int(jit)),
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
