"""The layers of workloads, in each variant, beside torch."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cute_kernels import planning
from cute_kernels.architectures import Gpu
from cute_kernels.planning.plans import Choice
from cute_kernels.problems import ConvProblem, Problem
from cute_kernels.problems.tasks import Forward, InputGradient, ProductTask, WeightGradient
from cute_kernels.problems.tensor_type import DTYPE_BYTES
from cute_kernels.registry import Registry, Request
from cute_kernels.registry.build import Kernel, kernels_for
from cute_kernels.registry.files import fingerprint
from cute_kernels.runtime import bind
from cute_kernels.specs.gemm import GemmSpec
from cute_kernels.stored import to_json
from cute_kernels.tuning.rival import rival
from cute_kernels.tuning.timer import Contender
from cute_kernels.tuning.torch_equivalent import empty_like_task, torch_equivalent, torch_settings
from cute_kernels.tuning.trial import Trial, replay_fault
from cute_kernels.tuning.tuner import fill_for_timing, tune_task
from cute_kernels.workloads import Layer
from cute_kernels.workloads.descriptions import describe

from .bench import Bench, WrongResult, rounded

# The weight of each variant. Measurements are ordered by this times the layer's share of its model's time.
VARIANTS = {"bare": 16, "fused": 4, "forward_backward": 3, "nchw": 1, "tf32": 1, "mma_double": 0.5, "mma_single": 0.5}
TUNED_VARIANTS = ("bare", "fused")
NARROW_CHANNELS = 64
_LEAST_SHARE = 0.02  # the smallest layer still counts in a geometric mean
_MAINLOOP_VARIANTS = ("mma_single", "mma_double")
_READS = {Forward: (0, 1), InputGradient: (2, 1), WeightGradient: (2, 0)}  # of (input, weight, the result's gradient)
# Assumed durations, from which `prepare` works out how many layers fit a step's slot.
_RACE_SECONDS = 1.0  # to plan, capture and warm up again
_CALLS_IN_A_RACE = 1000  # at roofline speed: the rounds of every contender, and cuDNN's trials of slow algorithms
_INDUCTOR_SECONDS = 3.0  # for one pointwise kernel


@dataclass(frozen=True)
class LayerJob:
    workload: str
    variant: str
    problem: Problem
    count: int
    candidates: int = 1  # to tune over first
    section = "layers"
    patience = 120  # seconds

    @property
    def fields(self) -> dict[str, Any]:
        key = f"{self.workload}/{self.variant}/{fingerprint(to_json(self.problem, by_fields=True))[:12]}"
        named = {"workload": self.workload, "variant": self.variant, "layer": describe(self.problem)}
        return {"key": key, **named, "dtype": self.problem.dtype, "count": self.count}

    @property
    def tasks(self) -> tuple[ProductTask, ...]:
        return _tasks(self.problem, self.variant)

    def choice(self, gpu: Gpu) -> Choice | None:
        """The best choice with the variant's mainloop. None if the variant names none, or no choice has it."""
        if self.variant in _MAINLOOP_VARIANTS:
            for choice in planning.choices(self.tasks[0], gpu):
                kernel = choice.kernel
                if isinstance(kernel, GemmSpec) and kernel.a.loader != "halo" and kernel.mainloop == self.variant:
                    return choice
        return None

    def without_a_halo(self, gpu: Gpu) -> Choice | None:
        """For a bare layer that the cost model gives to the halo route, its best choice on any other."""
        if self.variant == "bare" and next(planning.choices(self.tasks[0], gpu)).route.startswith("halo"):
            return next(each for each in planning.choices(self.tasks[0], gpu) if not each.route.startswith("halo"))
        return None

    def kernels(self, registry: Registry, gpu: Gpu) -> list[Kernel]:
        if choice := self.choice(gpu):
            return [Kernel(spec, gpu.arch.name) for spec in planning.plan(self.tasks[0], gpu, choice).kernels]
        requests = (Request(task, gpu.arch.name, gpu.sm_count, self.candidates) for task in self.tasks)
        kernels = [kernel for request in requests for kernel in kernels_for(registry, request)]
        if other := self.without_a_halo(gpu):
            kernels += [Kernel(spec, gpu.arch.name) for spec in planning.plan(self.tasks[0], gpu, other).kernels]
        return kernels

    def seconds(self, gpu: Gpu) -> float:
        """How long it is assumed to take."""
        races = 1 + (self.candidates > 1)
        calls = _CALLS_IN_A_RACE * sum(_roofline_seconds(task.problem, gpu) for task in self.tasks)
        return races * (_RACE_SECONDS + calls + _INDUCTOR_SECONDS * (self.variant == "fused"))

    def measure(self, bench: Bench) -> dict[str, Any]:
        tuning = self._tune(bench)
        return self._race(bench) | tuning

    def _tune(self, bench: Bench) -> dict[str, Any]:
        task, registry = self.tasks[0], Registry.default()
        if self.candidates == 1 or not isinstance(next(planning.choices(task, bench.gpu)).kernel, GemmSpec):
            return {}
        outcome = tune_task(task, registry, bench.timer, self.candidates)
        if outcome.wrong:
            raise WrongResult("; ".join(f"{_name(choice)}: {fault}" for choice, fault in outcome.wrong.items()))
        predicted, times = outcome.predicted_us, outcome.times_us.items()
        return {"candidates": [_entry(choice, predicted.get(choice)) | {"us": rounded(us)} for choice, us in times]}

    def _race(self, bench: Bench) -> dict[str, Any]:
        tasks, inputs, choice = self.tasks, self._inputs(bench.device), self.choice(bench.gpu)
        reads = [_READS[type(task)] for task in tasks] if len(tasks) > 1 else [range(len(inputs))]
        bound = [bind(task, [inputs[at] for at in read], choice=choice) for task, read in zip(tasks, reads)]
        ours, checked, narrow = {"ours": _in_turn(bound, reads)}, list(zip(tasks, bound)), {}
        if other := self.without_a_halo(bench.gpu):
            ours["im2col"] = im2col = bind(tasks[0], inputs, choice=other)
            checked.append((tasks[0], im2col))
            narrow["narrow"] = max(self.problem.input[1], self.problem.output[1]) <= NARROW_CHANNELS
        for task, run in checked:
            if fault := Trial(task, bench.device).fault(run):
                raise WrongResult(f"{_name(run.plan.choice)}: {fault}")

        contenders = {**ours, "torch": _in_turn([*map(_by_torch, tasks)], reads)}
        if self.variant == "fused":
            contenders["compiled"] = _by_torch(tasks[0], compiled_for=inputs)
        # Only float32 gets torch's newer precision switches: once they are set, parts of Inductor refuse to run.
        with torch_settings() if self.problem.dtype == "float32" else nullcontext():
            times, written = bench.race(bench.timer, contenders, inputs)
        for name, contender in ours.items():
            if fault := replay_fault(written[name], contender(inputs)):
                raise WrongResult(f"{name}: {fault}")
        return times | {
            **narrow,
            "flops": 2 * sum(task.macs for task in tasks),
            "launches": [launch.spec.name for one in bound for launch in one.plan.launches],
            "plans": [_planned(task, one.plan.choice, bench.gpu) for task, one in zip(tasks, bound)],
        }

    def _inputs(self, device: torch.device) -> list[Tensor]:
        forward = self.tasks[0]
        tensors = (*forward.inputs, *(forward.outputs if self.variant == "forward_backward" else ()))
        inputs = [empty_like_task(forward, tensor, device) for tensor in tensors]
        fill_for_timing(forward, inputs, torch.Generator(device).manual_seed(0))
        return inputs


def layer_jobs(
    workloads: Mapping[str, Sequence[Layer]], variants: Sequence[str], gpu: Gpu, candidates: int = 1
) -> list[LayerJob]:
    """The most valuable first. Layers that a variant makes alike are one job."""
    values = {}
    for name, layers in workloads.items():
        for variant in variants:
            counts: Counter[Problem] = Counter()
            for layer in layers:
                for problem in _as_variant(layer.problem, variant, gpu):
                    counts[problem] += layer.count
            seconds = {problem: count * _roofline_seconds(problem, gpu) for problem, count in counts.items()}
            for problem, count in counts.items():
                job = LayerJob(name, variant, problem, count, candidates if variant in TUNED_VARIANTS else 1)
                values[job] = VARIANTS[variant] * (seconds[problem] / sum(seconds.values()) + _LEAST_SHARE)
    return sorted(values, key=lambda job: -values[job])


def shrunk(layer: Layer) -> Layer:
    """The same kind of layer, small enough for the simulator."""
    problem, most = layer.problem.bare(), 16
    if not isinstance(problem, ConvProblem):
        return Layer(replace(problem, input=(most, most), weight=(most, most)), layer.count)
    groups, taps = min(problem.groups, most), problem.weight[2:]
    first, second = (
        min(extent, max(1, most // groups)) for extent in (problem.weight[0] // problem.groups, problem.weight[1])
    )
    reach = [0 if problem.transposed else (tap - 1) * gap for tap, gap in zip(taps, problem.dilation)]
    extents = [min(extent, span + 3) for extent, span in zip(problem.input[2:], reach)]
    channels = groups * (first if problem.transposed else second)
    small = replace(problem, input=(1, channels, *extents), weight=(groups * first, second, *taps), groups=groups)
    return Layer(small, layer.count)


def _as_variant(problem: Problem, variant: str, gpu: Gpu) -> Iterator[Problem]:
    """Yields the problem as the variant times it, or nothing if the variant does not apply."""
    bare = problem.bare()
    if isinstance(bare, ConvProblem):
        bare = replace(bare, memory_format="contiguous" if variant == "nchw" else "channels_last")
    elif variant == "nchw":
        return
    if not bare.macs or (variant in _MAINLOOP_VARIANTS and next(planning.choices(Forward(bare), gpu)).kernel is None):
        return
    if variant == "fused":
        yield replace(bare, bias=True, residual=True, activation=problem.activation or "relu")
    else:
        yield replace(bare, dtype="float32") if variant == "tf32" else bare


def _tasks(problem: Problem, variant: str) -> tuple[ProductTask, ...]:
    gradients = (InputGradient(problem), WeightGradient(problem)) if variant == "forward_backward" else ()
    return Forward(problem), *gradients


def _roofline_seconds(problem: Problem, gpu: Gpu) -> float:
    task, rate = Forward(problem), gpu.peak_macs_per_second(DTYPE_BYTES[problem.dtype])
    moved = sum(tensor.nbytes for tensor in (*task.inputs, *task.outputs))
    return max(problem.macs / rate, moved / gpu.chip.memory_bytes_per_second)


def _in_turn(calls: Sequence[Contender], reads: Sequence[Sequence[int]]) -> Contender:
    return lambda inputs: [result for call, read in zip(calls, reads) for result in call([inputs[at] for at in read])]


def _by_torch(task: ProductTask, compiled_for: Sequence[Tensor] = ()) -> Contender:
    """Eager torch, or with example inputs, the compiled rival that tuning also uses."""
    problem = task.problem
    if isinstance(problem, ConvProblem) and problem.rank == 1 and problem.channels_last:
        # Torch would copy a 1D convolution's input to contiguous, so it gets this one as 2D, of height 1.
        in_2d = _by_torch(replace(task, problem=_with_one_row(problem)), [x.unsqueeze(-2) for x in compiled_for])
        return lambda inputs: [y.squeeze(2) for y in in_2d([x.unsqueeze(-2) for x in inputs])]
    if not compiled_for:
        return partial(torch_equivalent, task)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Inductor cannot compile")  # an eager time must not pass for a compiled one
        return rival(task, compiled_for)


def _with_one_row(problem: ConvProblem) -> ConvProblem:
    leading = {"stride": 1, "dilation": 1, "padding": (0, 0), "output_padding": 0}
    fields: dict[str, Any] = {name: (first, *getattr(problem, name)) for name, first in leading.items()}
    fields |= {name: (*getattr(problem, name)[:2], 1, getattr(problem, name)[2]) for name in ("input", "weight")}
    return replace(problem, **fields)


def _planned(task: ProductTask, choice: Choice, gpu: Gpu) -> dict[str, Any]:
    seconds = planning.predicted_seconds(task, gpu, choice)
    return {"task": to_json(task)} | _entry(choice, seconds and 1e6 * seconds)


def _entry(choice: Choice, predicted_us: float | None) -> dict[str, Any]:
    """With the task and the GPU, this is all that the cost model takes, so it can be fitted to the results."""
    return {"choice": to_json(choice), "predicted_us": predicted_us and rounded(predicted_us)}


def _name(choice: Choice) -> str:
    return f"{choice.route}: {choice.kernel.name if choice.kernel else ''} / {choice.splits}"
