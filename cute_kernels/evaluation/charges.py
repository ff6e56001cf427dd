"""What each launch is charged: the longest of its bytes' time, its FLOPs' time and, if it is ours, its code's bound."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils.flop_counter import flop_registry

from .. import planning
from ..architectures import Gpu
from ..models.compile.graph.nodes import arguments, example, first_input, operation
from ..models.costs import placement_of
from ..ops import library
from ..ops.arguments import forward_problem, problem_of
from ..ops.call import Call, options_of, split_scalars
from ..ops.support import float32_refusal
from ..planning.plans import Launch, MapArgument, Placement
from ..planning.region import Pointer
from ..problems import Problem
from ..problems.tasks import Forward, InputGradient, WeightGradient
from ..problems.tensor_type import dense_strides
from ..sass.bound import Bounds
from ..torch_private import tree_leaves

# Assumed for an H100: what a copy and a large cuBLAS product sustain, and the gap between two nodes of a CUDA graph.
# Another chip is taken to reach the same shares of its own peaks.
BYTES_PER_SECOND = 3e12
FLOPS_PER_SECOND = 7e14
LAUNCH_SECONDS = 1.5e-6
_H100 = Gpu.named("sm_90a")
_FMAS_PER_CYCLE = 128  # of one SM, in float32

Arithmetic = Literal["16-bit", "tf32", "fma"]  # the first two run on the tensor cores


class Charge(NamedTuple):
    gpu: Gpu
    kind: str
    bytes: int
    flops: int = 0
    launches: int = 1
    arithmetic: Arithmetic = "16-bit"
    planned: tuple[Launch, ...] = ()  # the launches themselves, if they are ours
    bound: float = 0  # the least seconds that their machine code allows
    what: str = ""  # the ops that it runs, if they are torch's
    layer: str = ""  # if it is one call of torch's libraries
    eager: bool = False  # whether it runs outside the compiled graphs

    @property
    def roofline(self) -> float:
        chip = self.gpu.chip
        tensor_rate = FLOPS_PER_SECOND * _peak_macs(self.gpu) / _peak_macs(_H100)
        fma_rate = 2 * _FMAS_PER_CYCLE * self.gpu.sm_count * chip.clock_hz
        flop_rate = {"16-bit": tensor_rate, "tf32": tensor_rate / 2, "fma": fma_rate}[self.arithmetic]
        byte_rate = BYTES_PER_SECOND * chip.memory_bytes_per_second / _H100.chip.memory_bytes_per_second
        return max(self.bytes / byte_rate, self.flops / flop_rate)

    @property
    def seconds(self) -> float:
        return self.launches * LAUNCH_SECONDS + max(self.roofline, self.bound)


def _peak_macs(gpu: Gpu) -> float:
    return gpu.sm_count * gpu.chip.peak_macs_per_cycle * gpu.chip.clock_hz


def seconds(charges: Sequence[Charge]) -> float:
    return sum(charge.seconds for charge in charges)


def layer_seconds(problem: Problem, gpu: Gpu) -> float:
    """The time of a forward pass's bytes or FLOPs, by which layers are ranked."""
    task = Forward(problem)
    return Charge(gpu, "", sum(each.nbytes for each in (*task.inputs, *task.outputs)), 2 * problem.macs).roofline


def bounded(charges: Sequence[Charge], bounds: Bounds, jobs: int | None = None) -> list[Charge]:
    """Adds the machine-code bound to each charge, compiling the kernels that the registry lacks."""
    bounds.compile((launch for charge in charges for launch in charge.planned), jobs)
    return [each._replace(bound=sum(bounds.of(launch).seconds for launch in each.planned)) for each in charges]


def torch_charges(node: Node, nbytes: int, gpu: Gpu) -> Iterator[Charge]:
    """The charges for a call to one of torch's libraries. Copies inside the library cannot be seen."""
    name, (args, kwargs) = operation(node).strip("_"), map_arg((node.args, node.kwargs), example)
    if name == "convolution_backward":
        given = map_arg(arguments(node), example)
        tensors = [given[key] for key in ("grad_output", "input", "weight")]
        flops = 2 * tensors[given["transposed"]].numel() * tensors[2][0].numel()
        for kind, wanted in zip(("dgrad", "wgrad"), given["output_mask"]):
            if wanted:
                yield Charge(gpu, kind, sum(each.nbytes for each in tensors), flops, arithmetic=_arithmetic(node))
        if given["output_mask"][2]:
            yield Charge(gpu, "reduction", tensors[0].nbytes, what="a bias's gradient")
    elif formula := flop_registry.get(getattr(node.target, "overloadpacket", None)):
        flops = int(formula(*args, **kwargs, out_val=example(node)))
        kind = "attention" if "attention" in name else "fprop or matmul"
        # The bytes are counted here, since Inductor's own count stops at 10^9 elements of a tensor.
        nbytes = sum(map(_distinct_bytes, tree_leaves(map_arg([*node.all_input_nodes, node], example))))
        yield Charge(gpu, kind, nbytes, flops, arithmetic=_arithmetic(node), what=name)
    else:
        yield Charge(gpu, name or "copy", nbytes)


def _distinct_bytes(value: Any) -> int:
    """Of a tensor, without the repeats of a broadcast."""
    if not isinstance(value, Tensor):
        return 0
    return prod(extent for extent, stride in zip(value.shape, value.stride()) if stride) * value.itemsize


def _arithmetic(product: Node) -> Arithmetic:
    is_convolution = operation(product).startswith("convolution")
    if is_convolution and _is_depthwise(product):
        return "fma"
    if example(first_input(product)).element_size() <= 2:
        return "16-bit"
    return "fma" if float32_refusal(is_convolution) else "tf32"


def _is_depthwise(convolution: Node) -> bool:
    given = arguments(convolution)
    return bool(given["groups"] > 1 and example(given["weight"]).shape[1] == 1)


def our_charges(node: Node, nbytes: int, gpu: Gpu) -> Iterator[Charge]:
    """Every launch of the op's plan. The phases of one product share its bytes and its useful FLOPs."""
    if node.target in (library.POINTWISE, library.POINTWISE_UNCAPTURED, library.SUM_TO):
        yield Charge(gpu, "reduction" if node.target is library.SUM_TO else "pointwise", nbytes)
        return
    laid_out = node.meta.get("eager_input_vals", (map_arg(node.args, example),))[0]
    task, tensors = _task_of(node.target, laid_out)
    types = (*task.inputs, *task.outputs)
    rank = len(task.problem.output)
    placements = [Placement(dense_strides(t.shape, task.channels_last and len(t.shape) == rank)) for t in types]
    for position, tensor in enumerate(tensors):
        if tensor.ndim == len(types[position].shape):
            placements[position] = placement_of(tensor, types[position].shape, placements[position])
    plan = planning.plan(task, gpu, placements=placements)
    sizes = [each.nbytes for each in (*types, *plan.workspaces)]

    def touched(launches: Sequence[Launch]) -> int:
        pointers = (each.base if isinstance(each, MapArgument) else each for one in launches for each in one.arguments)
        return sum(sizes[buffer] for buffer in {each.buffer for each in pointers if isinstance(each, Pointer)})

    if products := tuple(filter(_multiplies, plan.launches)):
        kind = {InputGradient: "dgrad", WeightGradient: "wgrad"}.get(type(task), "fprop or matmul")
        on_tensor_cores: Arithmetic = "tf32" if task.problem.dtype == "float32" else "16-bit"
        arithmetic = on_tensor_cores if products[0].macs else "fma"
        yield Charge(gpu, kind, touched(products), 2 * task.problem.macs, len(products), arithmetic, products)
    for launch in plan.launches:
        if not _multiplies(launch):
            yield Charge(gpu, launch.purpose, min(launch.traffic.l2_bytes, touched([launch])), planned=(launch,))


def _multiplies(launch: Launch) -> bool:
    return launch.macs > 0 or launch.spec.family.startswith("depthwise")


def _task_of(op: Any, args: Sequence[Any]) -> tuple[Forward | InputGradient | WeightGradient, list[Tensor]]:
    """The task behind one of our ops, with its input tensors and then any given outputs."""
    if op in (*library.INPUT_GRADIENT, *library.WEIGHT_GRADIENT):
        gradient, factor, shape, *options = args
        is_dgrad = op in library.INPUT_GRADIENT
        shapes = (shape, factor.shape) if is_dgrad else (factor.shape, shape)
        problem = problem_of(*shapes, factor.dtype, options_of(options))
        return (InputGradient if is_dgrad else WeightGradient)(problem), [gradient, factor]
    results, args = (args[0], args[1:]) if op in (*library.FORWARD_INTO, library.FED_INTO) else ([], args)
    call = Call.of_fed_op(args) if op in (library.FED, library.FED_INTO, library.FED_UNCAPTURED) else Call.of_op(args)
    operands = split_scalars(call.operands, call.epilogue)[0]
    given = (call.input, call.weight, call.bias, call.residual, *operands, *(call.feed.tensors if call.feed else ()))
    return Forward(forward_problem(call)), [each for each in (*given, *results) if isinstance(each, torch.Tensor)]
