"""Estimates a layer on our kernels beside the same layer on cuBLAS or cuDNN. docs/planning.md has the evidence."""

from collections.abc import Set
from dataclasses import replace
from math import inf, prod
from typing import Literal, NamedTuple

from ..architectures import Gpu
from ..epilogue import ACCUMULATOR, Result, operand
from ..layouts.arithmetic import ceil_div
from ..layouts.linear import VECTOR_BYTES
from ..problems import ConvProblem, LinearProblem, Problem
from ..problems.tasks import Forward, InputGradient, ProductTask, WeightGradient
from ..problems.tensor_type import DTYPE_BYTES
from .gemm.by_sample import BY_SAMPLE
from .gemm.cost import pass_seconds, transfer_seconds
from .planner import rank

LIBRARY_TILE = 128, 256  # rows and columns
COMPUTE_BOUND = 2  # cuBLAS sustains its rate only if multiplying takes this many times as long as the transfers
NARROW_CHANNELS = 128  # a layer with at most this many channels, in or out, fills that tile badly
NARROW_SLOWDOWN = 1.5  # cuDNN's time over ours on a narrow filter: about the least that its timings show

Role = Literal["input", "weight", "product"]  # one of a problem's tensors, or its gradient
_COMPUTED: dict[type, Role] = {Forward: "product", InputGradient: "input", WeightGradient: "weight"}


class Comparison(NamedTuple):
    our_seconds: float
    torch_seconds: float


def compare_with_torch(task: ProductTask, gpu: Gpu, strided: Set[Role] = frozenset()) -> Comparison | None:
    """Our time and torch's, or None for an unmodelled route. `strided` are tensors whose channels are not innermost."""
    seconds, choice = rank(task, gpu).best
    if choice.kernel is None:
        return _compare_ragged_depthwise(task, gpu) if choice.route == "depthwise" else None
    problem, ours = task.problem, seconds + _staging_seconds(task, strided, gpu)
    if isinstance(problem, ConvProblem) and not problem.channels_last:  # its plan's time has our copies already
        product = replace(task, problem=replace(problem, memory_format="channels_last"))
        ours, seconds = seconds, rank(product, gpu).best.seconds
        if isinstance(task, Forward) and "input" not in strided:  # but it assumes a contiguous input
            moved = 2 * _bytes_of(problem, "input")
            is_staged = _is_aligned(problem.input[1], problem)
            ours += pass_seconds(moved, gpu) if choice.route == BY_SAMPLE else -transfer_seconds(moved, gpu) * is_staged
    copies = _copy_seconds(problem, _copied_by_library(task, strided), gpu)
    return Comparison(ours, _product_seconds(task, seconds, gpu) + copies + _unfused_seconds(task, gpu))


def _compare_ragged_depthwise(task: ProductTask, gpu: Gpu) -> Comparison | None:
    """Our depthwise kernels copy every tensor whose channels are not whole vectors. Torch's read them where they lie.

    The kernels themselves are not modelled, so each side's counts as one pass over its tensors.
    """
    if _is_aligned(task.problem.input[1], task.problem):
        return None
    kernel = pass_seconds(sum(_bytes_of(task.problem, role) for role in _COMPUTED.values()), gpu)
    copies = sum(pass_seconds(2 * tensor.nbytes, gpu) for tensor in (*task.inputs, *task.outputs))
    return Comparison(kernel + copies, kernel + _unfused_seconds(task, gpu))


def _staging_seconds(task: ProductTask, strided: Set[Role], gpu: Gpu) -> float:
    """Our copies. Those of the two tensors that are read share a launch."""
    read = strided - {_COMPUTED[type(task)]}
    return _copy_seconds(task.problem, strided, gpu) - gpu.rates.launch_seconds * (len(read) > 1)


def _product_seconds(task: ProductTask, ours: float, gpu: Gpu) -> float:
    """The library's time for the bare product. It equals ours, a good kernel's, unless timings say otherwise."""
    problem = task.problem
    if min(problem.weight[:2]) <= NARROW_CHANNELS:
        return ours if _is_matrix_product(problem) else NARROW_SLOWDOWN * ours
    is_grouped = isinstance(problem, ConvProblem) and problem.groups > 1
    if is_grouped or not all(_is_aligned(channels, problem) for channels in problem.weight[:2]):
        return ours
    return min(ours, _wide_seconds(task, gpu))


def _wide_seconds(task: ProductTask, gpu: Gpu) -> float:
    """Whole waves of a large tile, at the rate that cuBLAS sustains. Infinite where memory would hold it back."""
    problem = task.problem
    result = getattr(problem, _COMPUTED[type(task)])
    size, columns = prod(result), result[0 if isinstance(task, WeightGradient) else problem.channel_axis]
    tiles = ceil_div(size // columns, LIBRARY_TILE[0]) * ceil_div(columns, LIBRARY_TILE[1])
    occupied = ceil_div(tiles, gpu.sm_count) * gpu.sm_count * prod(LIBRARY_TILE) * task.macs / size
    rate = gpu.chip.library_share * gpu.peak_macs_per_second(DTYPE_BYTES[problem.dtype])
    moved = sum(_bytes_of(problem, role) for role in ("input", "weight", "product"))
    compute = occupied / rate
    return gpu.rates.launch_seconds + compute if compute > COMPUTE_BOUND * transfer_seconds(moved, gpu) else inf


def _copied_by_library(task: ProductTask, strided: Set[Role]) -> Set[Role]:
    problem = task.problem
    if isinstance(problem, LinearProblem) or _is_matrix_product(problem):
        return set()  # a matrix is read in either order
    # Torch makes a 1D convolution's tensors contiguous, which cuDNN then undoes.
    copied: Set[Role] = {"input", "weight", "product"} if problem.rank == 1 else strided
    writes_in_place = isinstance(task, Forward) and problem.dtype == "float32" and not problem.transposed
    return copied - {"product"} if writes_in_place else copied


def _copy_seconds(problem: Problem, roles: Set[Role], gpu: Gpu) -> float:
    """The time to copy these tensors' layouts. An input that needs padding is exempt: the plan copies it anyway."""
    is_padded = not _is_aligned(problem.input[problem.channel_axis], problem)
    return sum(pass_seconds(2 * _bytes_of(problem, role), gpu) for role in roles if not (role == "input" and is_padded))


def _unfused_seconds(task: ProductTask, gpu: Gpu) -> float:
    """Torch's passes for what we fuse: at best one before the product, one after it, and one for statistics."""
    if not isinstance(task, Forward):
        return 0.0
    problem = task.problem
    product, is_linear = _bytes_of(problem, "product"), isinstance(problem, LinearProblem)
    passes = [2 * _bytes_of(problem, "input")] if problem.is_fed else []
    if any(result.is_statistic for result in task.results):
        passes.append(product)
    # cuBLAS adds a bias itself, and cuDNN does not.
    given = Result(ACCUMULATOR + operand(0) if problem.bias and is_linear else ACCUMULATOR, problem.dtype)
    if any(result != given for result in task.results if not result.is_statistic):
        operands = task.split_inputs(task.inputs)[2]
        passes.append(product + sum(tensor.nbytes for tensor in (*operands, *task.outputs)))
    return sum(pass_seconds(moved, gpu) for moved in passes)


def _is_matrix_product(problem: Problem) -> bool:
    if isinstance(problem, LinearProblem):
        return True
    is_pointwise = all((axis.taps, axis.stride, axis.extent) == (1, 1, axis.outputs) for axis in problem.axes)
    return is_pointwise and problem.groups == 1


def _is_aligned(channels: int, problem: Problem) -> bool:
    return channels * DTYPE_BYTES[problem.dtype] % VECTOR_BYTES == 0


def _bytes_of(problem: Problem, role: Role) -> int:
    return prod(getattr(problem, role)) * DTYPE_BYTES[problem.dtype]
