"""Puts fused ops into a Dynamo graph in place of chains.

Convolutions run channels-last, whatever the model's own layout. Each result is handed back in the strides that torch
gave it, so a later `view` still works. Inductor folds that step into the reader; between two fused ops it is skipped.

What is derived from parameters is computed at every call, since no cache can see every write to them. It is written as
foreach operations over all layers, which Inductor gathers into shared launches.
"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ...epilogue.text import encode_epilogue
from ...ops.library import FORWARD
from ...problems import ConvProblem, Problem
from ...problems.tensor_type import dense_strides
from ..layers import TorchCall
from .chains import Chain, Operand, fixed_float
from .dataflow import Dataflow, batch_norm_arguments, example, hints

_LINEAR, _CONV = FORWARD
_FORMATS = {(0, 2, 3, 1): torch.channels_last, (0, 2, 3, 4, 1): torch.channels_last_3d}
_Statistics = tuple[Tensor, Tensor, Tensor | None, Tensor | None, float]  # mean, variance, weight, bias, epsilon


def arranged(tensor: Tensor, order: list[int], copy: bool = False) -> Tensor:
    """The tensor, dense with its axes in memory in `order`, outermost first."""
    layout = torch.contiguous_format if order == sorted(order) else _FORMATS.get(tuple(order))
    if layout is not None:  # Inductor writes a named format directly, but may copy once more after a permutation
        return tensor.clone(memory_format=layout) if copy else tensor.contiguous(memory_format=layout)
    dense = arranged(tensor.permute(order), sorted(order), copy)
    return dense.permute([order.index(axis) for axis in range(len(order))])


def _channels_last_order(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def scales_and_shifts(*norms: _Statistics) -> list[tuple[Tensor, Tensor]]:
    """The float32 scale and shift of each batch norm."""
    means, variances = ([norm[field].float() for norm in norms] for field in (0, 1))  # type: ignore[union-attr]
    weights = [torch.ones_like(mean) if norm[2] is None else norm[2].float() for norm, mean in zip(norms, means)]
    biases = [torch.zeros_like(mean) if norm[3] is None else norm[3].float() for norm, mean in zip(norms, means)]
    deviations = torch._foreach_sqrt([variance + norm[4] for variance, norm in zip(variances, norms)])
    scales = torch._foreach_div(weights, deviations)
    return list(zip(scales, torch._foreach_sub(biases, torch._foreach_mul(means, scales))))


def channels_last_weights(*weights: tuple[Tensor, torch.dtype]) -> list[Tensor]:
    copies = [arranged(weight.to(dtype), _channels_last_order(weight.ndim)) for weight, dtype in weights]
    return list(torch._foreach_mul(copies, 1))


def channel_shape(channels: Any, rank: int) -> tuple[Any, ...]:
    """The shape of one value for each channel, as it broadcasts against a tensor of this rank."""
    return (channels, *(1,) * (rank - 2))


class Rewriter:
    def __init__(self, graph: Graph, dataflow: Dataflow) -> None:
        self._graph = graph
        self._dataflow = dataflow
        self._added: list[Node] = []
        self._batches: dict[object, Node] = {}

    def replace(self, chain: Chain, problem: Problem) -> None:
        product = chain.members[0]
        last_needed = max([product, *(source for operand in chain.operands for source in operand.sources)])
        with self._graph.inserting_before(last_needed.next):
            fused = self._fused_op(chain, problem)
            results = [self._call(operator.getitem, fused, position) for position in range(len(chain.epilogue))]
            if isinstance(problem, ConvProblem) and example(product).ndim < len(problem.output):
                results = [self._call(torch.squeeze, result, 0) for result in results]
            stand_ins, taken = {}, set()
            for member, position in chain.results.items():
                # Tensors that were distinct stay distinct, and nothing overwrites what the backward pass reads.
                copy = position in taken or member in self._dataflow.volatile
                taken.add(position)
                stand_ins[member] = self._call(arranged, results[position], _memory_order(member), copy)
        for member in reversed(chain.members):
            if member in stand_ins:
                stand_ins[member].meta = dict(member.meta)
                member.replace_all_uses_with(stand_ins[member])
                if member in self._dataflow.volatile:
                    self._dataflow.volatile.add(stand_ins[member])
            self._graph.erase_node(member)

    def finish(self) -> None:
        """Skips the layout changes that are undone at once, and drops what that leaves unread."""
        for node in self._added:
            source: Any = node.args[0]
            if node.target is arranged and source.target is arranged and source not in self._dataflow.volatile:
                node.update_arg(0, source.args[0])
        for node in reversed(self._added):
            if not node.users:
                self._graph.erase_node(node)
        self._dataflow.protect_updates()

    def _call(self, function: Any, *args: Any) -> Node:
        self._added.append(self._graph.call_function(function, args))
        return self._added[-1]

    def _fused_op(self, chain: Chain, problem: Problem) -> Node:
        product = chain.members[0]
        call, result = TorchCall.of(product.target, product.args, product.kwargs), example(product)
        rank = len(problem.output)
        order = _channels_last_order(rank) if isinstance(problem, ConvProblem) else None

        def prepared(node: Node, order: list[int] | None) -> Node:
            value = example(node)
            if value.dtype != result.dtype:  # under autocast
                node = self._call(torch.ops.aten._to_copy.default, node)
                node.kwargs = {"dtype": result.dtype}
            if order and value.ndim < rank:
                node = self._call(torch.unsqueeze, node, 0)
            return self._call(arranged, node, order) if order else node

        if order and not _is_ready(example(call.weight), result.dtype):
            weight = self._batched(channels_last_weights, (call.weight, result.dtype), [call.weight], product)
        else:
            weight = prepared(call.weight, None)
        tensors = (prepared(call.input, order), weight, call.bias and prepared(call.bias, None))
        operands = [self._operand(operand, product, order or list(range(rank))) for operand in chain.operands]
        epilogue = problem.epilogue and encode_epilogue(problem.epilogue)
        shared = (*tensors, None, operands, None, epilogue, False)
        if not isinstance(problem, ConvProblem):
            return self._call(_LINEAR, *shared)
        same = call.geometry.get("padding") == "same"  # which follows a weight of dynamic size
        padding = None if same else [side for pair in problem.padding for side in pair]
        geometry = (problem.stride, padding, problem.dilation, problem.output_padding, problem.groups)
        return self._call(_CONV, *shared, *geometry, problem.transposed, True)

    def _operand(self, operand: Operand, product: Node, order: list[int]) -> Node:
        node, result = operand.node, example(product)
        if operand.role == "tensor":
            value = example(node)
            whole = hints(value.shape) == hints(result.shape) and 0 not in hints(value.stride())
            return self._call(arranged, node, order) if whole and value.ndim == len(order) else node
        if operand.role != "channels":
            node = self._folded(operand, product)
        return self._call(torch.reshape, node, channel_shape(-1, result.ndim))

    def _folded(self, operand: Operand, product: Node) -> Node:
        arguments = batch_norm_arguments(operand.node)
        statistics = [arguments[name] for name in ("running_mean", "running_var", "weight", "bias")]
        norm = (*statistics, fixed_float(arguments["eps"]))
        pair = self._batched(scales_and_shifts, norm, operand.sources, product)
        return self._call(operator.getitem, pair, int(operand.role == "shift"))

    def _batched(self, function: Any, item: tuple[Any, ...], sources: list[Node], product: Node) -> Node:
        """`function(item)[0]`. Items made of graph inputs, which are there from the start, share one call."""
        shared = all(source.op == "placeholder" and source not in self._dataflow.volatile for source in sources)
        # Autograd gives every result of a foreach operation a gradient if one has, which would thaw frozen layers.
        trained = any(example(source).requires_grad for source in sources)
        group = (
            (function, self._dataflow.region(product), example(product).device, trained) if shared else (product, item)
        )
        if group not in self._batches:
            self._batches[group] = self._graph.call_function(function)
        batch = self._batches[group]
        if item not in batch.args:
            batch.args = (*batch.args, item)
        reader = self._call(operator.getitem, batch, batch.args.index(item))
        if reader < batch:  # an earlier product waited for a late operand
            reader.prepend(batch)
        return reader


def _is_ready(weight: Tensor, dtype: torch.dtype) -> bool:
    shape, strides = hints(weight.shape), hints(weight.stride())
    wanted = dense_strides(shape, channels_last=True)  # type: ignore[arg-type]
    in_place = all(extent == 1 or have == want for extent, have, want in zip(shape, strides, wanted))
    return in_place and weight.dtype == dtype


def _memory_order(node: Node) -> list[int]:
    strides = hints(example(node).stride())
    return sorted(range(len(strides)), key=lambda axis: -(strides[axis] or 0))
