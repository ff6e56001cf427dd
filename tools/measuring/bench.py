"""Where measurements are taken: on a GPU, or for a rehearsal in the simulator, where no time is real."""

import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch._inductor.config
from torch import Tensor

from cute_kernels.architectures import Gpu
from cute_kernels.runtime.active import active_driver
from cute_kernels.tuning.timer import Contender, GraphClock, Timer
from cute_kernels.tuning.torch_equivalent import cudnn_autotuning

from ..hardware.features import gated
from .results import REHEARSAL

REHEARSAL_SM_COUNT = 4


class WrongResult(Exception):
    """A contender does not compute what torch does, so its time would mean nothing."""


class StoppedClock:
    """Says that everything takes a second. It runs the work only once, in place of the first replay."""

    device = torch.device("cpu")
    device_name = REHEARSAL
    l2_bytes = 0

    def capture(self, work: Callable[[], None]) -> list[Callable[[], None]]:
        return [work]

    def seconds(self, captured: list[Callable[[], None]]) -> float:
        while captured:
            captured.pop()()
        return 1.0


@dataclass(frozen=True)
class Bench:
    timer: Timer
    model_timer: Timer  # one pass in a graph: a model's own activations clear the L2 cache

    @property
    def device(self) -> torch.device:
        return self.timer.clock.device

    @property
    def gpu(self) -> Gpu:
        return active_driver().describe(self.device)

    @property
    def rehearsal(self) -> bool:
        return self.device.type != "cuda"

    def race(
        self, timer: Timer, contenders: Mapping[str, Contender], inputs: Sequence[Tensor]
    ) -> tuple[dict[str, Any], dict[str, list[Sequence[Tensor]]]]:
        """Each contender's time as `<name>_us` with the GPU's state just after, and what its timed replays wrote."""
        timings = timer.race(contenders, inputs, checked=contenders)
        times = {f"{name}_us": rounded(timing.us) for name, timing in timings.items()}
        return times | self.sensors(), {name: timing.written for name, timing in timings.items()}

    def is_usable(self) -> bool:
        """After a kernel's fault, every later call in the process fails too."""
        try:
            torch.ones(1, device=self.device).item()
        except RuntimeError:
            return False
        return True

    def sensors(self) -> dict[str, int]:
        try:
            return {"clock_mhz": torch.cuda.clock_rate(), "power_watts": torch.cuda.power_draw() // 1000}
        except Exception:  # no nvidia-ml-py, or NVML's own errors on a GPU that hides these; the times still stand
            return {}


@contextmanager
def open_bench(rehearse_arch: str | None = None) -> Iterator[Bench]:
    """Torch is at its best inside: cuDNN times its algorithms, and nothing records gradients."""
    with cudnn_autotuning(), torch.no_grad():
        if rehearse_arch is None:
            clock = GraphClock()
            with gated():
                yield Bench(Timer(clock), Timer(clock, max_calls=1))
        else:
            simulator, timer = importlib.import_module("tests.simulator"), Timer(StoppedClock(), max_calls=1)
            scalar = torch._inductor.config.patch({"cpp.vec_isa_ok": False})  # see tests/conftest.py
            with simulator.simulated_gpu(rehearse_arch, REHEARSAL_SM_COUNT), scalar, gated():
                yield Bench(timer, timer)


def rounded(microseconds: float) -> float:
    return float(f"{microseconds:.5g}")
