"""`compare`: times a model on a GPU eagerly, under Inductor and under our backend. The benchmark's models use it."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..architectures import Gpu
from ..models.compile.backend import compile_graph
from ..models.report import Decision, Report
from ..ops.support import gpu_for
from ..torch_private import compile_fx, forgetting_compilations
from ..tuning.timer import Contender, EventClock, GraphClock, Timer, copy_of
from ..tuning.torch_equivalent import cudnn_autotuning, torch_settings
from .charges import layer_seconds
from .display import LISTED, Bars, chart, table
from .step import Model, Step, users_autocast

ERROR_OVER_TORCHS = 2  # the limit is a multiple of torch's own error, since rounding errors grow with a model's depth
_FLOAT32_NOISE = 1e-5
_NO_GPU = "ck.estimate(model, *inputs) needs none"


class Measurement(NamedTuple):
    seconds: float  # of one step
    peak_bytes: int  # allocated during a step, beyond the weights and the inputs
    error: float  # against float32: the largest of the results' relative errors, in the Euclidean norm


@dataclass(frozen=True, repr=False)
class Comparison:
    subject: str
    gpu: Gpu
    device_name: str
    measurements: dict[str, Measurement]  # of "eager", "Inductor" and "cute_kernels"
    report: Report
    notes: tuple[str, ...]

    @property
    def speedup(self) -> float:
        """The time of the faster of eager torch and Inductor, over ours."""
        return self.measurements[self._rival].seconds / self.measurements["cute_kernels"].seconds

    @property
    def error(self) -> float:
        """Our relative error against float32. It is infinite for a NaN or a wrong shape."""
        return self.measurements["cute_kernels"].error

    def chart(self, path: str | PathLike[str] | None = None) -> Any:
        """Draws the times and the largest layers, saves that if there is a path, and returns the matplotlib figure."""
        times = {name: {"": each.seconds * 1e3} for name, each in self.measurements.items()}
        panels, layers = [Bars(f"measured ms on {self.device_name}", times)], dict[str, dict[str, float]]()
        for decision in self._layers[:LISTED]:
            parts = layers.setdefault(decision.layer, {"on cute_kernels": 0, "on torch": 0})
            parts["on torch" if decision.reason else "on cute_kernels"] += self._size(decision) * 1e6
        if layers:
            panels.append(Bars("the largest layers' forward us, estimated from their bytes and FLOPs", layers))
        return chart(f"{self.subject}: {self.speedup:.2f}x", panels, path)

    def __repr__(self) -> str:
        return f"<Comparison of {self.subject}: {self.speedup:.2f}x, error {self.error:.2g}>"

    def __str__(self) -> str:
        rows = [
            (name, f"{each.seconds * 1e3:.3f}", f"{each.peak_bytes / 1e6:.1f}", f"{each.error:.2e}")
            for name, each in self.measurements.items()
        ]
        lines = [
            f"{self.subject}, on {self.device_name}",
            *table([("", "ms", "peak MB", "error"), *rows], "<>>>"),
            f"Speedup over {self._rival}: {self.speedup:.2f}x",
        ]
        torchs = max(self.measurements[name].error for name in ("eager", "Inductor"))
        if self.error > max(ERROR_OVER_TORCHS * torchs, _FLOAT32_NOISE):
            lines.append("WARNING: the error of cute_kernels is over twice torch's. Do not rely on its results here.")
        layers = self._layers
        moved = sum(each.reason is None for each in layers)
        lines += [*self.notes, "", f"{moved} of {len(layers)} layers on cute_kernels, largest first:"]
        shapes = (" x ".join(map(str, each.problem.input)) if each.problem else "" for each in layers)
        return "\n".join(
            lines + table([(each.layer, shape, each.outcome) for each, shape in zip(layers, shapes)], "<<<")
        )

    @property
    def _rival(self) -> str:
        return min("Inductor", "eager", key=lambda name: self.measurements[name].seconds)

    @property
    def _layers(self) -> list[Decision]:
        return sorted(self.report, key=self._size, reverse=True)

    def _size(self, decision: Decision) -> float:
        return layer_seconds(decision.problem, self.gpu) if decision.problem else 0


def compare(model: Model, /, *inputs: Any, **keywords: Any) -> Comparison:
    """Prints and returns the time, peak memory and error of `model(*inputs, **keywords)` on its GPU, three ways.

    Those are eager torch, Inductor and our backend. A model in training mode is timed through its backward pass.
    Copies are run, so the model and the inputs are left as they were.
    """
    if not torch.cuda.is_available():
        raise RuntimeError(f"compare times the model on a GPU, and torch finds none here; {_NO_GPU}")
    step = Step(model, inputs, keywords, autocast=users_autocast("cuda"))
    devices = {each.device for each in (*step.module.parameters(), *step.inputs) if each.ndim}
    if len(devices) != 1 or next(iter(devices)).type != "cuda":
        found = " and ".join(sorted(map(str, devices))) or "no device"
        raise ValueError(f"the model and its inputs must be on one GPU, and are on {found}; {_NO_GPU}")
    with torch.cuda.device(device := devices.pop()):
        result = compared(step, device)
    print(result)
    return result


def compared(
    step: Step, device: torch.device, timer: Timer | None = None, others: Mapping[str, Contender] | None = None
) -> Comparison:
    """The engine of `compare`. `others` run the same step in further ways."""
    gpu, report, notes = gpu_for(device), Report(), []
    with forgetting_compilations(), torch.random.fork_rng([device] * (device.type == "cuda")), cudnn_autotuning():
        before = _random_state(device)
        expected = _in_float32(step)
        if not torch.equal(before, _random_state(device)):
            notes.append("The model draws random numbers, which differ between runs and count as errors.")
        contenders = {
            "eager": step.runner(),
            "Inductor": step.runner(lambda graph, inputs: compile_fx(graph, inputs)),
            "cute_kernels": step.runner(lambda graph, inputs: compile_graph(graph, inputs, options={"report": report})),
            **(others or {}),
        }
        contenders = {name: _owning_its_results(run, step) for name, run in contenders.items()}
        errors = {name: _error(run([*map(copy_of, step.inputs)]), expected) for name, run in contenders.items()}
        peaks = {name: _peak_bytes(run, step.inputs, device) for name, run in contenders.items()}
        if timer is None:
            waits = _waits_for_the_gpu(contenders["eager"], step.inputs)
            timer = Timer(EventClock() if waits else GraphClock(), max_calls=1)  # a model's activations clear L2
            notes += ["The model waits for the GPU, so no CUDA graph holds it, and the host's time counts."] * waits
        timings = timer.race(contenders, step.inputs, checked=contenders)
    measurements = {}
    for name, timing in timings.items():
        error = max(errors[name], *(_error(results, expected) for results in timing.written))
        measurements[name] = Measurement(timing.us / 1e6, peaks[name], error)
    return Comparison(str(step), gpu, timer.clock.device_name, measurements, report, tuple(notes))


def _in_float32(step: Step) -> Sequence[Tensor]:
    def widened(tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor.clone()

    inputs, keywords = step.arguments(step.inputs)
    wide = Step(step.model, inputs, keywords, widened)
    with torch_settings(autotune=False, float32="ieee"):
        expected = wide.runner()(wide.inputs)
    if not expected:
        raise ValueError("the model returns no floating-point tensor, so there is nothing to compare")
    return expected


def _error(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    if [each.shape for each in results] != [each.shape for each in expected]:
        return math.inf
    errors = []
    for result, reference in zip(results, expected):
        # An infinity that both have, as in masked logits, is no error and no part of the norm.
        difference = torch.where(result == reference, 0, result - reference).norm()
        errors.append(float(difference / reference.nan_to_num(0, 0, 0).norm()) if difference else 0.0)
    return math.inf if any(map(math.isnan, errors)) else max(errors)


def _owning_its_results(run: Contender, step: Step) -> Contender:
    """Copies any result that shares memory with an input or a weight, since the timer overwrites results with NaN."""
    state = {each.untyped_storage().data_ptr() for each in (*step.module.parameters(), *step.module.buffers())}

    def owning(inputs: Sequence[Tensor]) -> list[Tensor]:
        shared = state | {each.untyped_storage().data_ptr() for each in inputs}
        return [each.clone() if each.untyped_storage().data_ptr() in shared else each for each in run(inputs)]

    return owning


def _peak_bytes(run: Contender, inputs: Sequence[Tensor], device: torch.device) -> int:
    if device.type != "cuda":  # the benchmark's rehearsal
        return 0
    copies = [*map(copy_of, inputs)]
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    run(copies)
    return torch.cuda.max_memory_allocated(device) - before


def _waits_for_the_gpu(run: Contender, inputs: Sequence[Tensor]) -> bool:
    """Whether the step makes the host wait for the GPU, as `.item()` does."""
    copies, earlier = [*map(copy_of, inputs)], torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        run(copies)
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode(earlier)
    return False


def _random_state(device: torch.device) -> Tensor:
    return torch.cat([torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])])
