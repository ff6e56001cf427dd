"""Which ops the pass sees whole, and which as their primitives.

Activations and eval-mode batch norm stay whole until it has run, so that each gets the tree that `epilogue=` gives it:
a shorter and more accurate one than its primitives spell, and the one that registries were built for.
"""

from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg

from ....torch_private import suggest_memory_format
from ..graph.builder import Builder
from ..graph.nodes import example, operation
from ..graph.pointwise import ACTIVATIONS, BATCH_NORM

aten = torch.ops.aten

Table = dict[Any, Callable[..., Any]]

_WHOLE = (*ACTIVATIONS, BATCH_NORM.overloadpacket.__name__)
_PRODUCTS = ("mm", "addmm")  # Inductor turns small ones into sums, by rules that differ between devices
_MAX_POOL_GRADIENT = aten.max_pool2d_with_indices_backward.default


def _glu(input: Tensor, dim: int = -1) -> Tensor:
    value, gate = aten.split.Tensor(input, input.shape[dim] // 2, dim)
    return value * gate.sigmoid()


def _prelu(input: Tensor, weight: Tensor) -> Tensor:
    """One decomposition of PReLU for all devices. The meta device would otherwise get a different one."""
    return aten._prelu_kernel(input, weight.reshape([-1 if axis == 1 else 1 for axis in range(input.ndim)]))


def group_norm_parts(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, batch: int, channels: int, pixels: int, *rest: Any
) -> tuple[Tensor, ...]:
    """Decomposes group norm alike on all devices, unlike torch, so a workload recorded on one serves another."""
    groups, epsilon = rest
    grouped = input.to(torch.promote_types(input.dtype, torch.float32)).reshape(
        batch, groups, channels // groups, pixels
    )
    variance, mean = torch.var_mean(grouped, (2, 3), correction=0, keepdim=True)
    reciprocal = (variance + epsilon).rsqrt()
    normed, per_channel = (grouped - mean) * reciprocal, [groups, channels // groups, 1]
    if input.ndim > 2:  # rows stay grouped to the end, so that Inductor gives their norm one kernel
        normed, per_channel = normed.reshape(input.shape), [channels, *(1,) * (input.ndim - 2)]
    normed = normed if weight is None else normed * weight.reshape(per_channel)
    normed = normed if bias is None else normed + bias.reshape(per_channel)
    statistics = (each.squeeze((2, 3)).to(input.dtype) for each in (mean, reciprocal))
    normed = normed.to(input.dtype)
    return normed if input.ndim > 2 else normed.reshape(input.shape), *statistics


def _native_group_norm(input: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """`group_norm_parts`, with the strides that torch gives the result, on which later views may rely."""
    normed, *statistics = group_norm_parts(input, *rest)
    layout = suggest_memory_format(input) if input.is_cpu else torch.contiguous_format
    return normed.contiguous(memory_format=layout), *statistics


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    weight: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Decomposes `nn.MultiheadAttention`'s fast path into its ordinary one, which exposes the projections."""
    masks: dict[str, Any] = {}
    if mask is not None:  # the fast path hides whatever is not zero
        hidden = query.new_zeros(mask.shape).masked_fill(mask != 0, -torch.inf)
        masks = (
            {"key_padding_mask": hidden} if mask_type == 1 else {"attn_mask": hidden.flatten(0, max(mask.ndim - 3, 0))}
        )
    transposed = {id(each): each.transpose(0, 1) for each in (query, key, value)}  # shared inputs share a product
    inputs = (transposed[id(each)] for each in (query, key, value))
    arguments: Any = (*inputs, width, heads, qkv_weight, qkv_bias, None, None, False, 0.0, weight, bias, False)
    options = {"need_weights": need_weights, "average_attn_weights": average_attn_weights, **masks}
    result, weights = F.multi_head_attention_forward(*arguments, **options)
    return result.transpose(0, 1).contiguous(), weights


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any, **masking: Any) -> Tensor:
    """Decomposes `nn.TransformerEncoderLayer`'s fast path into its ordinary one."""
    projections, (gelu, norm_first, epsilon), norms = rest[:4], rest[4:7], rest[7:11]
    up, down = rest[11:13], rest[13:15]
    options = {"need_weights": False, **masking, **dict(zip(("mask", "mask_type"), rest[15:]))}

    def attend(x: Tensor) -> Tensor:
        return _attention(x, x, x, width, heads, *projections, **options)[0]

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if gelu else F.relu)(F.linear(x, *up)), *down)

    for block, norm in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if norm_first:
            x = x + block(F.layer_norm(x, (width,), norm[0], norm[1], epsilon))
        else:
            x = F.layer_norm(x + block(x), (width,), norm[0], norm[1], epsilon)
    return x


OPENED: Table = {
    aten.glu.default: _glu,
    aten.prelu.default: _prelu,
    aten.native_group_norm.default: _native_group_norm,
    aten._native_multi_head_attention.default: _attention,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}


def before_the_pass(table: Table) -> Table:
    kept = {getattr(aten, name) for name in (*_WHOLE, *_PRODUCTS)}
    rules = {
        op: _unless_constant(rule) if getattr(op, "overloadpacket", op) in kept else rule for op, rule in table.items()
    }
    if scattering := rules.get(_MAX_POOL_GRADIENT):
        rules[_MAX_POOL_GRADIENT] = partial(_max_pool_gradient, scattering)
    return rules | OPENED


def _max_pool_gradient(scattering: Callable[..., Any], gradient: Tensor, input: Tensor, *options: Any) -> Any:
    """Keeps the op whole where few windows cover a pixel, so that Inductor gathers the gradient inside its readers.

    Torch's own rule scatters it into contiguous float32 memory, which is three more passes between two of our layers.
    """
    taps, strides, _, dilations = options[:4]
    is_narrow = max(taps) <= 2 * min(strides or taps) and set(dilations) == {1}
    return NotImplemented if is_narrow else scattering(gradient, input, *options)


def _unless_constant(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Applies the rule only if an argument is symbolic: left whole, the op would fix a changing float's value."""

    def decomposition(*args: Any, **kwargs: Any) -> Any:
        changing = any(isinstance(each, torch.SymFloat | torch.SymInt) for each in (*args, *kwargs.values()))
        return rule(*args, **kwargs) if changing else NotImplemented

    return decomposition


def after_the_pass(builder: Builder, table: Table, lowerings: Container[Any]) -> None:
    """Decomposes what was kept whole and went into no epilogue, and what the pass added and Inductor cannot lower."""
    for node in list(builder.graph.nodes):
        unlowered = node in builder.added and node.target not in lowerings
        if (unlowered or operation(node) in _WHOLE) and node.target in table:
            with builder.before(node):
                decompose(builder, node, node.target, table)


def decompose(builder: Builder, node: Node, function: Any, table: Table) -> None:
    """Replaces the node with the ops that `function` runs on its arguments, decomposed by the table."""
    inputs = node.all_input_nodes

    def call(*values: Any) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), dict(zip(inputs, values)).__getitem__)
        return function(*args, **kwargs)

    with builder.faking():
        # Distinct objects, since the tracer tells its inputs apart by identity.
        traced = make_fx(call, table)(
            *(each.detach() if isinstance(each, Tensor) else each for each in map(example, inputs))
        )
    traced.graph.eliminate_dead_code()
    copies = dict(zip(traced.graph.find_nodes(op="placeholder"), inputs))
    for part in traced.graph.nodes:
        if part.op == "call_function":
            args, kwargs = map_arg((part.args, part.kwargs), copies.__getitem__)
            copies[part] = builder.call(part.target, *args, **kwargs)
    results: Any = map_arg(traced.graph.output_node().args[0], copies.__getitem__)
    pairs = [(node, results)] if isinstance(results, Node) else [(item, results[item.args[1]]) for item in node.users]
    for old, new in pairs:
        new.meta = old.meta
        old.replace_all_uses_with(new)
    for old in dict.fromkeys([*(old for old, _ in pairs), node]):
        builder.graph.erase_node(old)
