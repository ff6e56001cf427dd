"""Runs the steps, each in a process of its own. This process never touches the GPU."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cute_kernels.architectures import ARCHITECTURES
from cute_kernels.registry import Registry

from ..measuring.results import FAILED_STATUS, OUT_OF_TIME_STATUS, BadInput, Row, read_results
from .processes import GRACE_SECONDS, run_logged
from .record import FAILED, PASSED, SKIPPED, UNFINISHED, Record
from .steps import SANITIZER, TUNING_CANDIDATES, Step, Tests, Timings, environment
from .watchdog import PATIENCE

_WINDING_UP_SECONDS = 20  # for the benchmark's last measurement and its chart
_CRASHES = 4  # of the benchmark in one step, after which it has failed
_HIDDEN = ("cutlass", "typer", "hypothesis")  # in a rehearsal, since a GPU host need not have them
_PROBE = """
import json, torch
gpu = torch.cuda.get_device_properties(0)
print(json.dumps([gpu.name, [gpu.major, gpu.minor], gpu.multi_processor_count]))
"""


def local_gpu_name(manifest: Row) -> str:
    """Without this check, the tests would quietly run in the simulator."""
    probe = subprocess.run([sys.executable, "-c", _PROBE], capture_output=True, text=True)
    if probe.returncode:
        reason = probe.stderr.strip().rpartition("\n")[2]
        raise BadInput(f"torch finds no GPU here ({reason}); --rehearse runs the steps in the simulator")
    name, capability, sm_count = json.loads(probe.stdout.splitlines()[-1])
    if (tuple(capability), sm_count) != (ARCHITECTURES[manifest["arch"]].capability, manifest["sm_count"]):
        raise BadInput(
            f"the kernels are for {manifest['arch']} with {manifest['sm_count']} SMs, and this {name} has compute "
            f"capability {capability[0]}.{capability[1]} and {sm_count}; prepare again with --arch and --sm-count"
        )
    return name


@dataclass
class Runner:
    manifest: Row
    record: Record
    scratch: Path  # holds the unpacked registry
    deadline: float

    @property
    def rehearsal(self) -> bool:
        return self.record.data["rehearsal"]

    def run(self, steps: Sequence[Step], again: bool) -> None:
        """Passes over the steps that have an outcome, unless `again`."""
        registry = Registry(self.scratch / "registry")
        self.record.restore_tunings(registry)
        for step in steps:
            if not again and self.record.outcome("smoke") == FAILED:
                print("The smoke test failed, so nothing else is tried. --steps runs the steps that it names.")
                return
            if not again and self.record.outcome(step.name) not in (None, UNFINISHED):
                continue
            started = time.monotonic()
            if self.deadline - started < step.least_seconds:
                return
            print(f"{step.name}: ", end="", flush=True)
            outcome, detail, output = self._test(step) if isinstance(step, Tests) else self._time(step, again)
            self.record.put(step.name, outcome, time.monotonic() - started, detail)
            self.record.save_tunings(registry)
            print(f"{outcome} after {time.monotonic() - started:.0f} s; {detail}", flush=True)
            if outcome == FAILED:
                print(output[-2500:], flush=True)

    def _test(self, step: Tests) -> tuple[str, str, str]:
        command, variables = step.command(0), self._environment()
        if not self.rehearsal:
            command = step.command(min(step.workers, os.cpu_count() or 1))
            variables[PATIENCE] = str(step.patience)
        if step.sanitized and not self.rehearsal:
            if not shutil.which(SANITIZER[0]):
                return SKIPPED, f"{SANITIZER[0]} is not on the PATH", ""
            command = [*SANITIZER, *command]
            variables["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # or it sees one large allocation
        seconds, whole = self._allowance(step)
        status, output = run_logged(command, variables, None if math.isinf(seconds) else seconds, self.record.log)
        if status is None:
            return (FAILED, f"timed out after {seconds:.0f} s", output) if whole else (UNFINISHED, "out of budget", "")
        if step.sanitized and "Device not supported" in output:
            return SKIPPED, "compute-sanitizer does not support this device", ""
        counts = re.findall(r"^(\d+ \w+.*) in [\d.]+s|^=+ (ERROR SUMMARY: .*)", output, re.MULTILINE)
        detail = "; ".join(map("".join, counts)) or f"exit status {status}"
        return FAILED if status else PASSED if "passed" in detail else SKIPPED, detail, output

    def _time(self, step: Timings, again: bool) -> tuple[str, str, str]:
        """The benchmark goes on after a measurement that killed it, so it is simply started again."""
        end = time.monotonic() + self._allowance(step)[0]
        for attempt in range(_CRASHES):
            seconds = end - time.monotonic()
            command = self._benchmark(step, seconds - _WINDING_UP_SECONDS) + ["--retry"] * (again and not attempt)
            timeout = None if math.isinf(seconds) else seconds
            status, output = run_logged(command, self._environment(), timeout, self.record.log)
            if status in (0, FAILED_STATUS):
                return FAILED if status else PASSED, self._progress(), output
            if status in (None, OUT_OF_TIME_STATUS) or end - time.monotonic() < step.least_seconds:
                return UNFINISHED, self._progress(), output
        return FAILED, f"the benchmark ended early {_CRASHES} times; {self._progress()}", output

    def _benchmark(self, step: Timings, budget: float) -> list[str]:
        options = {
            "--variants": step.variants,
            "--tune": TUNING_CANDIDATES,
            "--limit": step.measurements(self.rehearsal),
            "--budget": f"{budget:.0f}",
            "--results": self.record.benchmark,
            "--commit": self.record.data["commit"],
            "--rehearse": self.manifest["arch"] if self.rehearsal else None,
        }
        words = [f"{name}={value}" for name, value in options.items() if value is not None]
        return [sys.executable, "tools/benchmark.py", *self.manifest["workloads"], "--brief", *words]

    def _progress(self) -> str:
        if not self.record.benchmark.exists():
            return "nothing is measured"
        data = read_results(self.record.benchmark)
        return "in all, " + ", ".join(f"{len(data[section])} {section}" for section in ("layers", "models", "failures"))

    def _allowance(self, step: Step) -> tuple[float, bool]:
        """Seconds, and whether they are all that the step asks for. The simulator takes as long as it needs."""
        wanted, left = math.inf if self.rehearsal else step.timeout, self.deadline - time.monotonic() - GRACE_SECONDS
        return min(wanted, left), wanted <= left

    def _environment(self) -> dict[str, str]:
        if not self.rehearsal:
            return environment(self.scratch / "registry", jit=False, gpu=True)
        # A stub package would not do: the DSL's .pth file puts the real one ahead of PYTHONPATH.
        (self.scratch / "sitecustomize.py").write_text(f"import sys; sys.modules.update({dict.fromkeys(_HIDDEN)})\n")
        return environment(self.scratch / "registry", jit=False, gpu=False, first_on_path=[self.scratch])
