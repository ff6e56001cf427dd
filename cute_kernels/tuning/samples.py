"""What `check` runs when it is given no workload: small tasks that between them reach every kind of kernel.

A new mainloop is picked up by itself, and so is a new route that one of these tasks can take. Anything else needs a
task here. tests/tuning/test_samples.py fails if a kind of task or a family of kernels has none, or if no task of a
family is large enough to go twice round each of its rings.
"""

from collections.abc import Hashable, Iterator
from dataclasses import replace

from .. import planning
from ..architectures import Architecture, Gpu
from ..epilogue import ACCUMULATOR, GATE, Result, apply, operand, scalar
from ..epilogue.tree import MEAN, VARIANCE
from ..planning.plans import Choice
from ..problems import ConvProblem, LinearProblem, Problem
from ..problems.tasks import Forward, InputGradient, Pointwise, Sum, Task, WeightGradient
from ..problems.tensor_type import DTYPE_BYTES, TensorType
from ..specs.gemm import GemmSpec

# Ranking for so few SMs gives small tasks the tiles of real layers, and the same kernels on every chip of a kind.
_RANKING_SM_COUNT = 4


def sample_choices(arch: Architecture, dtype: str) -> Iterator[tuple[Task, Choice]]:
    """Yields each task's best choice, and any other choice that covers a kernel feature not yet seen."""
    seen: set[Hashable] = set()
    for task in _tasks(dtype):
        for rank, choice in enumerate(planning.choices(task, Gpu(arch, _RANKING_SM_COUNT))):
            traits = set(_traits(choice))
            if rank == 0 or not traits <= seen:
                seen |= traits
                yield task, choice


def gpus_to_check(gpu: Gpu, choice: Choice) -> list[Gpu]:
    """The whole GPU, and for a GEMM also one cluster of it.

    Spread over all SMs, a small task gives each CTA one tile, which may never release and refill a stage of a ring.
    """
    return [gpu, Gpu(gpu.arch, choice.kernel.cluster)] if isinstance(choice.kernel, GemmSpec) else [gpu]


def _traits(choice: Choice) -> Iterator[Hashable]:
    yield choice.route
    if isinstance(spec := choice.kernel, GemmSpec):
        yield from (spec.mainloop, spec.schedule, ("split", choice.splits > 1))
        if halo := spec.halo:
            yield from (("halo", spec.mainloop, halo.resident), ("resident", halo.resident, choice.route))
            yield from (("halo", halo.backward, spec.phased), ("slides", halo.slides), ("halo", spec.cluster))
            yield ("bundle", halo.bundle is not None)
        if spec.wgrad_halo:
            yield ("wgrad halo", spec.mainloop)
        if spec.patch:
            yield ("patch", spec.a.loader, bool(spec.resident_tiles))
        yield from (("multicast", side.loader) for side in (spec.a, spec.b) if side.multicast)


def _tasks(dtype: str) -> Iterator[Task]:
    """The sample tasks. No extent is a multiple of its tile, and no two axes have the same extent."""
    conv = ConvProblem((7, 56, 15, 11), (120, 56, 3, 3), padding=1, dtype=dtype)
    strided = replace(conv, stride=2)
    depthwise = replace(conv, weight=(56, 1, 3, 3), groups=56)
    image = TensorType(conv.output, dtype)

    yield Forward(LinearProblem((500, 456), (248, 456), dtype=dtype))
    yield Forward(LinearProblem((5, 2120), (56, 2120), dtype=dtype))  # few rows and a long sum, as in decoding
    yield Forward(replace(conv, bias=True, residual=True, activation="relu"))
    yield from (kind(strided) for kind in (InputGradient, WeightGradient))
    yield Forward(ConvProblem((2, 16, 4, 5, 6), (24, 16, 2, 3, 3), padding=1, dilation=(2, 1, 1), dtype=dtype))
    yield Forward(ConvProblem((7, 16, 900), (24, 16, 3), stride=9, dtype=dtype))  # a stride beyond TMA's
    yield from _stem_tasks(dtype)
    yield from _halo_tasks(conv)
    yield from _contiguous_tasks(replace(conv, memory_format="contiguous"))
    yield Forward(LinearProblem((40000, 16), (8, 16), dtype=dtype))  # more tiles than a GPU has SMs
    yield from (Forward(replace(strided, dtype=other)) for other in DTYPE_BYTES if other != dtype)
    yield from map(Forward, _fusions(replace(conv, input=(3, 56, 15, 11), weight=(48, 56, 3, 3))))
    yield from (kind(depthwise) for kind in (Forward, InputGradient, WeightGradient))
    yield from (kind(replace(depthwise, weight=(56, 1, 7, 7), padding=3)) for kind in (Forward, WeightGradient))
    yield Forward(LinearProblem((5, 0), (24, 0), bias=True, dtype=dtype))
    yield Pointwise(image.shape, (operand(0) * apply("sigmoid", operand(1)),), (image, image), (dtype,), True)
    yield Sum(image, TensorType((1, image.shape[1], 1, 1), dtype), True)


def _stem_tasks(dtype: str) -> Iterator[Task]:
    """An image of few channels in either order, its weight's gradient, and an embedding of patches."""
    stem = ConvProblem((19, 3, 21, 24), (24, 3, 7, 7), stride=2, padding=3, dtype=dtype)
    yield Forward(stem)
    yield WeightGradient(replace(stem, memory_format="contiguous"))
    yield Forward(ConvProblem((5, 3, 100, 116), (24, 3, 4, 4), stride=4, dtype=dtype))


def _halo_tasks(conv: ConvProblem) -> Iterator[Task]:
    """Upsampling, a pixel shuffle, narrow groups, sliding, a weight gradient, a ring of weights, and fed inputs."""
    yield Forward(replace(conv, input=(11, 56, 15, 11), weight=(56, 24, 4, 4), stride=2, transposed=True))
    shuffle = ConvProblem((3, 56, 15, 1, 11), (56, 48, 3, 2, 3), stride=(1, 2, 1), padding=(1, 0, 1), transposed=True)
    yield Forward(replace(shuffle, dtype=conv.dtype))
    yield InputGradient(replace(conv, weight=(56, 4, 3, 3), groups=14))
    yield Forward(ConvProblem((1, 24, 9, 15, 13), (24, 24, 3, 3, 3), padding=1, dtype=conv.dtype))
    yield WeightGradient(ConvProblem((2, 24, 5, 15, 13), (32, 24, 3, 3, 3), padding=1, dtype=conv.dtype))
    wide = replace(conv, input=(2, 264, 15, 11), weight=(56, 264, 3, 3))
    yield Forward(wide)
    affine = ACCUMULATOR * operand(0) + operand(1)
    for problem, cat_at in ((conv, 32), (wide, 0)):
        factors = (TensorType(problem.input[:2], "float32"),) * 2
        yield Forward(replace(problem, prologue=affine, prologue_operands=factors, cat_at=cat_at))
    yield Forward(replace(conv, input=(7, 56, 14, 22), cat_at=32, cat_scales=((2, 2), (1, 1))))


def _contiguous_tasks(conv: ConvProblem) -> Iterator[Task]:
    """Planes that are stored in pairs and singly, a result that is copied out, and each pass of a 1x1 layer."""
    yield Forward(replace(conv, input=(7, 56, 15, 12), bias=True, residual=True))
    yield Forward(replace(conv, stride=(2, 1)))
    yield WeightGradient(replace(conv, input=(1, 56, 9, 7), weight=(120, 56, 5, 5)))
    pointwise = replace(conv, input=(7, 200, 15, 24), weight=(120, 200, 1, 1), padding=0)
    yield Forward(replace(pointwise, bias=True, residual=True))
    yield from (kind(pointwise) for kind in (InputGradient, WeightGradient))


def _fusions(conv: ConvProblem) -> Iterator[Problem]:
    """A gate with a scalar, a transposed weight with a result of another type, and each kind of reduction."""
    y, dtype = ACCUMULATOR, conv.dtype
    linear = LinearProblem((850, 200), (112, 200), dtype=dtype)
    scale = apply("rsqrt", VARIANCE + 1e-5)
    yield replace(linear, epilogue=(y * apply("sigmoid", GATE * scalar(0)),))
    yield replace(linear, weight=(200, 112), transposed=True, epilogue=(y, Result(y / 3, "float32")))
    yield replace(conv, epilogue=(y, Result(y, dtype, "pixels", MEAN, 4), Result(y, dtype, "pixels", scale, 4)))
    yield replace(linear, epilogue=(Result(y, dtype, "channels", (y - MEAN) * scale),))
    yield replace(linear, weight=(320, 200), epilogue=(Result(y, dtype, "channels", (y - MEAN) * scale, 20),))
    yield replace(conv, epilogue=(Result(y, dtype, "pixels", MEAN, finished_dtype=dtype),))  # nothing else is stored
