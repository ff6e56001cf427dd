"""Which kernels a fused program needs, at every size that it allows and on every GPU of an architecture."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch.export import ExportedProgram

from ... import planning
from ...architectures import Gpu
from ...errors import UnsupportedProblem
from ...planning import cover
from ...problems.sizes import extremes, resized
from ...problems.tasks import Forward, Task
from ...specs.kernel import KernelSpec
from ..compile.graph.nodes import Extent, Shape
from ..compile.graph.tasks import tasks_in
from .devices import modules_of

# The small kernels around a product depend on the SM count, which a partition of a GPU may bring down to a few.
_SM_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_UNBOUNDED = 8  # a size with no upper bound gets fast kernels up to this many times the example's
_FACTORS = [2 ** (step / 2) for step in range(-32, 33)]


def layers_of(fused: ExportedProgram) -> list[tuple[Forward, Shape]]:
    """Each distinct task at the example's sizes, with its input's shape, in which dynamic sizes are symbols."""
    found = (each for part in modules_of(fused) for each in tasks_in(part.graph))
    return list(dict.fromkeys((task, input) for task, input, _ in found if isinstance(task, Forward)))


def kernels_for(fused: ExportedProgram, gpu: Gpu) -> list[KernelSpec]:
    """Fast kernels for `gpu` across the range of sizes, then those that let any other size, GPU or layout run."""
    layers = layers_of(fused)
    specs = [spec for task, _ in layers for spec in planning.plan(task, gpu).kernels]
    for task, input in layers:
        sizes: list[Task] = [task]
        if not all(isinstance(extent, int) for extent in input):
            sizes += _over_the_range(task, input, fused.range_constraints, gpu)
            specs += cover.covering(sizes, gpu, frozenset(specs))
            sizes += [replace(task, problem=problem) for problem in extremes(task.problem)]
        for tensor in (*task.inputs, *task.outputs):
            specs += planning.copy_kernels(tensor.dtype)
        for sm_count in (gpu.sm_count, *_SM_COUNTS):
            specs += cover.completing(sizes, Gpu(gpu.arch, sm_count), frozenset(specs))
    return list(dict.fromkeys(specs))


def _over_the_range(task: Forward, input: Shape, ranges: Mapping[Any, Any], gpu: Gpu) -> Iterator[Task]:
    """The task with all its dynamic axes scaled together, and with the first alone."""
    example = task.problem.input
    spans = [_span(extent, size, ranges) for extent, size in zip(input, example)]
    scaled = [
        tuple(min(max(round(size * factor), low), high) for size, (low, high) in zip(example, spans))
        for factor in _FACTORS
    ]
    for shape in dict.fromkeys([*scaled, *((each[0], *example[1:]) for each in scaled)]):
        with suppress(ValueError, UnsupportedProblem):  # smaller than the filter, or larger than any GPU's memory
            other = replace(task, problem=resized(task.problem, shape))
            planning.plan(other, gpu)
            yield other


def _span(extent: Extent, example: int, ranges: Mapping[Any, Any]) -> tuple[int, int]:
    """About the least and the most that an axis may be. Only speed depends on this."""
    if isinstance(extent, int):
        return extent, extent
    if not all(map(ranges.get, extent.free_symbols)):
        return 1, _UNBOUNDED * example
    bounds = {symbol: ranges[symbol] for symbol in extent.free_symbols}
    # Torch gives 2 as the lower bound of a size that may be 1.
    least = extent.subs({symbol: each.lower if each.lower > 2 else 1 for symbol, each in bounds.items()})
    is_bounded = all(each.upper.is_Integer for each in bounds.values())
    most = extent.subs({symbol: each.upper for symbol, each in bounds.items()}) if is_bounded else _UNBOUNDED * example
    return min(max(int(least), 1), example), max(int(most), example)
