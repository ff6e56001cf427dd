"""What kernel tests share: a GPU (real if there is one, else simulated), test tensors, references and assertions."""

from contextlib import contextmanager
from dataclasses import replace
from math import inf, nan
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from cute_kernels.architectures import Gpu
from cute_kernels.epilogue import MEAN, OPERATIONS, SUM, VARIANCE, operand
from cute_kernels.problems import LinearProblem
from cute_kernels.problems.tasks import Forward, InputGradient, Pointwise, Sum, computed_shape
from cute_kernels.problems.tensor_type import dense_strides
from cute_kernels.runtime.active import active_driver, use_driver
from cute_kernels.runtime.driver import Geometry
from tools.hardware.features import Blocked, gated

GUARD_BYTES = 512  # on each side of a tensor; keeps the allocator's alignment
CANARY = 0x5A
MAX_UNCHECKED_BYTES = 1 << 28


class Launched(NamedTuple):
    symbol: str
    geometry: Geometry


class WatchedDriver:
    """Wraps a driver: lists its launches, caps its SM count, and gives out NaN-filled memory between canaries."""

    def __init__(self, driver, device, sm_count):
        self.device = device
        self.launches = []
        self._driver = driver
        self._sm_count = sm_count
        self._unused = []  # no launch has come since these were given out, so it is too early to check them
        self._unchecked = []

    def __getattr__(self, name):
        return getattr(self._driver, name)

    def describe(self, device):
        gpu = self._driver.describe(device)
        return replace(gpu, sm_count=min(gpu.sm_count, self._sm_count))

    def empty(self, shape, strides, dtype, device):
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():  # canaries would be set only on replay
            return self._driver.empty(shape, strides, dtype, device).fill_(nan)
        if sum(map(len, self._unchecked)) > MAX_UNCHECKED_BYTES:
            self._check_used()
        size = _span(shape, strides) * dtype.itemsize
        memory = torch.full((size + 2 * GUARD_BYTES,), CANARY, dtype=torch.uint8, device=device)
        self._unused.append(memory)
        # A storage of its own keeps the storage offset at 0, as the ops' fake implementations promise.
        inside = memory.untyped_storage()[GUARD_BYTES : GUARD_BYTES + size]
        return torch.empty(0, dtype=dtype, device=device).set_(inside, 0, shape, strides).fill_(nan)

    def load(self, symbol, cubin, ptx, shared_bytes):
        return symbol, self._driver.load(symbol, cubin, ptx, shared_bytes)

    def resident_clusters(self, kernel, geometry):
        return self._driver.resident_clusters(kernel[1], geometry)

    def launch(self, kernel, geometry, parameters, stream, tensors):
        self.launches.append(Launched(kernel[0], geometry))
        self._driver.launch(kernel[1], geometry, parameters, stream, tensors)
        self._mark_used()

    def check_canaries(self):
        self._mark_used()
        self._check_used()

    def _mark_used(self):
        unused, self._unused = self._unused, []
        self._unchecked += unused

    def _check_used(self):
        if self.device.type == "cuda":
            torch.cuda.synchronize()  # results may come from any stream
        unchecked, self._unchecked = self._unchecked, []
        for memory in unchecked:
            guards = torch.cat([memory[:GUARD_BYTES], memory[-GUARD_BYTES:]])
            assert (guards == CANARY).all(), f"a kernel wrote outside its {len(memory) - 2 * GUARD_BYTES}-byte buffer"


class GpuUnderTest(NamedTuple):
    device: torch.device
    launches: list  # each has `symbol` and `geometry`; the simulator's also hold what it counted
    description: Gpu  # to plan with
    simulated: bool


@contextmanager
def on_gpu(arch="sm_90a", sm_count=132, seed=0, probed=""):
    """Runs the block's launches on the real GPU, or with none in the simulator, and then checks every canary.

    In a hardware check, the test is skipped if it needs a feature whose smoke test failed, other than the `probed` one.
    """
    if torch.cuda.is_available():
        if torch.cuda.get_device_capability() not in Gpu.named(arch).arch.sm_counts:
            pytest.skip(f"needs a GPU of architecture {arch}")
        with _watched(torch.device("cuda", torch.cuda.current_device()), sm_count, probed) as driver:
            yield GpuUnderTest(driver.device, driver.launches, driver.describe(driver.device), simulated=False)
    else:
        from tests.simulator import simulated_gpu

        with (
            simulated_gpu(arch, sm_count, seed) as simulator,
            _watched(torch.device("cpu"), sm_count, probed) as driver,
        ):
            yield GpuUnderTest(driver.device, simulator.launches, driver.describe(driver.device), simulated=True)


@contextmanager
def _watched(device, sm_count, probed):
    try:
        with gated(probed), use_driver(driver := WatchedDriver(active_driver(), device, sm_count)):
            yield driver
    except Blocked as refusal:
        pytest.skip(str(refusal))
    driver.check_canaries()


# Tensors


def _dtype(dtype):
    return getattr(torch, dtype) if isinstance(dtype, str) else dtype


def _span(shape, strides):
    return 0 if 0 in shape else 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides))


def small_integers(shape, dtype="bfloat16", device="cpu", seed=0, limit=2):
    """Whole numbers within +-limit. Their products sum exactly in float32, in any order."""
    values = torch.randint(-limit, limit + 1, tuple(shape), generator=torch.Generator().manual_seed(seed))
    return values.to(device, _dtype(dtype))


def random_normal(shape, dtype="bfloat16", device="cpu", seed=0, scale=1.0):
    return (torch.randn(tuple(shape), generator=torch.Generator().manual_seed(seed)) * scale).to(device, _dtype(dtype))


def guarded(tensor, strides=None, offset=0):
    """A copy with NaN around it and in every gap between its elements, starting `offset` elements off alignment."""
    strides = tensor.stride() if strides is None else strides
    guard = GUARD_BYTES // tensor.element_size()
    memory = tensor.new_full((offset + _span(tensor.shape, strides) + 2 * guard,), nan)
    view = memory.as_strided(tensor.shape, strides, guard + offset)
    distinct = tuple(slice(None) if stride else slice(1) for stride in strides)  # a stride of 0 repeats index 0
    view[distinct] = tensor.detach()[distinct]
    return view


VIEWS = ("contiguous", "channels_last", "channel_slice", "offset_one", "expanded_batch", "transposed_spatial")


def viewed(tensor, view, channel_axis=1):
    """A guarded copy that lies in memory as one of VIEWS, which are those of data/cases.json."""
    order, extents = list(range(tensor.dim())), list(tensor.shape)
    if view == "transposed_spatial":
        order[-2:] = order[:-3:-1]
    elif view != "contiguous":
        order.append(order.pop(channel_axis))
    if view == "channel_slice":
        extents[channel_axis] += 16
    by_axis = dict(zip(order, dense_strides([extents[axis] for axis in order])))
    if view == "expanded_batch":
        by_axis[0] = 0
    offset = {"channel_slice": 8, "offset_one": 1}.get(view, 0)
    return guarded(tensor, [by_axis[axis] for axis in range(tensor.dim())], offset)


def task_inputs(task, device="cpu", make=small_integers, seed=0):
    """Guarded inputs, dense in the task's memory format."""
    return [
        guarded(make(given.shape, given.dtype, device, seed * 16 + position), dense_strides(given.shape, last))
        for position, given in enumerate(task.inputs)
        for last in [task.channels_last and len(given.shape) == len(computed_shape(task))]
    ]


# References, in float64 on the CPU


def evaluate(expr, accumulator, operands, gate=None, scalars=(), dtype=torch.float64):
    inputs = {"accumulator": [accumulator], "gate": [gate], "operand": operands}
    values = {}
    for node in expr.nodes():
        args = [values[arg] for arg in node.args]
        if node.op in inputs:
            values[node] = inputs[node.op][node.leaf]
        elif node.op in ("constant", "scalar"):
            number = node.value if node.op == "constant" else float(scalars[node.leaf])
            values[node] = torch.tensor(number, dtype=torch.float32).to(dtype)
        elif node.op == "where":
            values[node] = torch.where(args[0] != 0, *args[1:])
        elif node.op == "normal_cdf":  # torch's own cancels in the lower tail
            values[node] = torch.erfc(args[0] * -(0.5**0.5)) / 2
        else:
            values[node] = getattr(torch, OPERATIONS[node.op].torch_name or node.op)(*args).to(dtype)
    return values[expr]


def product(problem, input, weight):
    """The problem's bare convolution or matrix product by torch, in the dtype given. Differentiable."""
    if isinstance(problem, LinearProblem):
        return F.linear(input, weight.T if problem.transposed else weight)
    if input.numel() == 0 or weight.numel() == 0:
        return input.new_zeros(problem.output) + input.sum() + weight.sum()
    stride, dilation, groups = problem.stride, problem.dilation, problem.groups
    sides = [side for pair in reversed(problem.padding) for side in pair]
    if not problem.transposed:
        return getattr(F, f"conv{problem.rank}d")(F.pad(input, sides), weight, None, stride, 0, dilation, groups)
    convolve = getattr(F, f"conv_transpose{problem.rank}d")
    whole = convolve(input, weight, None, stride, 0, problem.output_padding, groups, dilation)
    return F.pad(whole, [-side for side in sides])


def fed_input(task, inputs):
    """What the product reads: the input's parts side by side, under the prologue, which rounds."""
    parts, _, _, operands = task.split_inputs(inputs)
    for position, scales in enumerate(getattr(task.problem, "cat_scales", ())):
        large = F.interpolate(parts[position], scale_factor=scales)
        parts[position] = large[..., *map(slice, task.problem.input[2:])]
    whole = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
    if getattr(task.problem, "prologue", None) is None:
        return whole
    spread = [each.view(*each.shape, *(1,) * task.problem.rank) for each in operands]
    return (
        evaluate(task.problem.prologue, whole, spread).expand_as(whole).to(_dtype(task.problem.dtype)).to(whole.dtype)
    )


def reduced(problem, result, values, operands, scalars=()):
    """A reduced result, from its expression's unrounded values."""
    values, axis = values.to(_dtype(result.dtype)).double(), problem.channel_axis
    grouped = values.unflatten(axis, (values.shape[axis] // result.group, result.group))
    others = [each for each in range(result.over == "pixels", grouped.dim()) if each != axis]
    over = [axis + (result.group > 1)] if result.over == "channels" else others
    total, mean = grouped.sum(over, keepdim=True), grouped.mean(over, keepdim=True)
    variance = (grouped - mean).square().mean(over, keepdim=True)
    statistics = [each.squeeze(axis + 1).repeat_interleave(result.group, axis) for each in (total, mean, variance)]
    leaves = {leaf: operand(len(operands) + at) for at, leaf in enumerate((SUM, MEAN, VARIANCE))}
    finished = evaluate(result.finish.substitute(leaves), values, [*operands, *statistics], scalars=scalars)
    if result.over == "channels":
        return finished.expand(values.shape)
    return finished.expand(statistics[0].shape).reshape(problem.type_of(result).shape)


def reference(task, inputs, scalars=()):
    """The outputs of a task, or of a problem's forward pass, unrounded."""
    task = task if hasattr(task, "outputs") else Forward(task)
    inputs = [tensor.detach().to("cpu", torch.float64).contiguous() for tensor in inputs]
    if isinstance(task, Sum):
        return [inputs[0].sum_to_size(task.result.shape)]
    if isinstance(task, Pointwise):
        return [evaluate(expr, None, inputs, scalars=scalars).expand(task.shape) for expr in task.expressions]
    if isinstance(task, Forward):
        whole = product(task.problem, fed_input(task, inputs), inputs[1])
        y, gate = whole.chunk(2, task.problem.channel_axis) if task.problem.gated else (whole, None)
        return [
            reduced(task.problem, result, values.expand(whole.shape), inputs[2:], scalars)
            if result.over
            else values.expand(output.shape)
            for result, output in zip(task.results, task.outputs)
            for sums in [y if output.shape == y.shape else whole]
            for values in [evaluate(result.expression, sums, inputs[2:], gate, scalars)]
        ]
    gradient, other = inputs
    with torch.enable_grad():
        wanted = torch.zeros(task.outputs[0].shape, dtype=torch.float64, requires_grad=True)
        factors = (wanted, other) if isinstance(task, InputGradient) else (other, wanted)
        return list(torch.autograd.grad(product(task.problem, *factors), wanted, gradient))


# Assertions


def assert_exact(actual, expected):
    """`actual` is `expected` rounded once to its dtype."""
    rounded = expected.detach().cpu().to(actual.dtype)
    torch.testing.assert_close(actual.detach().cpu(), rounded, rtol=0, atol=0, equal_nan=True)


def assert_one_rounding(actual, expected, float32_error=2**-18):
    """`actual` is within half a unit in its last place of a float32 computation of `expected`.

    That computation's own error does not shrink where terms cancel, so it is relative to the largest finite value.
    """
    expected, limits = expected.detach().to("cpu", torch.float64), torch.finfo(actual.dtype)
    expected = torch.where(expected.to(actual.dtype).isinf(), expected * inf, expected)
    finite = expected[expected.isfinite()].abs()
    slack = float32_error * (finite.max().item() if finite.numel() else 0) + limits.tiny * limits.eps / 2
    actual = actual.detach().to("cpu", torch.float64)
    torch.testing.assert_close(actual, expected, rtol=limits.eps / 2, atol=slack, equal_nan=True)
