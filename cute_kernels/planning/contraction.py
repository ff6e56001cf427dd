"""Contractions: every matrix product of every problem, as one of the three passes of a convolution."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from math import prod

from ..epilogue import IDENTITY, Epilogue
from ..layouts.im2col import Axis
from ..problems import ConvProblem
from ..problems.tasks import Forward, InputGradient, Product, WeightGradient
from .region import Region


class Pass(Enum):
    """Named for the tensor that is computed from the other two."""

    FEATURES = "features"  # forward; the input gradient of a transposed convolution
    IMAGE = "image"  # the input gradient; a transposed convolution's forward
    FILTERS = "filters"  # the weight gradient


@dataclass(frozen=True)
class Contraction:
    """Regions have their channels as the last axis, whatever their strides.

    `image` is (batch, *extents, C), `features` is (batch, *outputs, K), and `filters` is (K, *taps, C / groups).
    A linear layer has no spatial axes, and may have any number of batch axes.
    """

    computes: Pass
    axes: tuple[Axis, ...]
    groups: int
    image: Region
    filters: Region
    features: Region
    results: tuple[Region, ...]  # one per expression of the epilogue; the first is also one of the three above
    epilogue: Epilogue = IDENTITY
    operands: tuple[Region, ...] = ()  # of the results' rank, with extent 1 where they broadcast
    full_size: tuple[bool, ...] = ()  # which operands were given in the results' own shape

    @property
    def dtype(self) -> str:
        return self.image.dtype

    @property
    def group_channels(self) -> int:
        return self.filters.shape[-1]

    @property
    def group_features(self) -> int:
        return self.filters.shape[0] // self.groups

    @property
    def taps(self) -> int:
        return prod(axis.taps for axis in self.axes)


def contraction_of(task: Product, inputs: Sequence[Region], outputs: Sequence[Region]) -> Contraction:
    problem = task.problem
    axes: tuple[Axis, ...] = ()
    groups, transposed = 1, False
    if isinstance(problem, ConvProblem):
        axes, groups, transposed = problem.axes, problem.groups, problem.transposed

    def channels_last(region: Region, rank: int = 0) -> Region:
        region = region.expand((1,) * (rank - len(region.shape)) + region.shape) if rank else region
        return region.move(1, -1) if axes else region

    first, second = map(channels_last, inputs[:2])
    results = tuple(map(channels_last, outputs))
    if isinstance(task, WeightGradient):
        image, features = (first, second) if transposed else (second, first)
        return Contraction(Pass.FILTERS, axes, groups, image, results[0], features, results)

    if isinstance(task, InputGradient) == transposed:
        product = (Pass.FEATURES, axes, groups, first, second, results[0], results)
    else:
        product = (Pass.IMAGE, axes, groups, results[0], second, first, results)
    if not isinstance(task, Forward):
        return Contraction(*product)
    operands = tuple(channels_last(region, len(problem.output)) for region in inputs[2:])
    full_size = tuple(
        region.shape == problem.output and position >= problem.bias for position, region in enumerate(inputs[2:])
    )
    return Contraction(*product, task.epilogue, operands, full_size)
