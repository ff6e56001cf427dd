"""`torch.compile(model, backend="cute_kernels")`: fuses each convolution and linear with what follows it.

The rewrite happens on Dynamo's graph, before autograd is traced, so the fused ops bring their own backward pass.
Inductor compiles whatever is left.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from ...errors import UnsupportedProblem
from ...ops.support import refusal
from ...problems import Problem
from ...problems.tensor_type import TensorType
from ...runtime.binding import dtype_name
from ..layers import FUNCTION_NAMES, NOT_PLAIN, TorchCall, slower_than_torch
from ..report import Fate, Report, announce
from .chains import Chain, Operand, chains
from .dataflow import Dataflow, example, hints, is_plain_tensor
from .rewrite import Rewriter, channel_shape


def compile_graph(
    module: GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """The backend. The options `report`, `strict` and `tune` are ours; `mode` and the others are Inductor's."""
    options = dict(options or {})
    report, strict = options.pop("report", None), options.pop("strict", False)
    fuse(module, report, strict, options.pop("tune", False))
    if any(isinstance(tensor, torch.Tensor) and tensor.is_meta for tensor in inputs):
        return module.forward  # only shapes are wanted, as by `record`
    if mode is not None:
        options = torch._inductor.list_mode_options(mode) | options
    from torch._inductor.compile_fx import compile_fx  # seconds to import

    return compile_fx(module, list(inputs), config_patches=options)  # type: ignore[return-value]


def fuse(module: GraphModule, report: Report | None = None, strict: bool = False, tune: bool = False) -> None:
    """Rewrites the graph, and those nested in it (checkpointed blocks, branches), in place."""
    for part in module.modules():
        if not isinstance(part, GraphModule):
            continue
        products = [node for node in part.graph.nodes if node.target in FUNCTION_NAMES]
        if not products:
            continue
        dataflow = Dataflow(part.graph)
        rewriter = Rewriter(part.graph, dataflow)
        for product in products:
            fate, chain = _decide(product, dataflow, tune)
            announce(fate, report, strict)
            if chain is not None and fate.problem is not None:
                rewriter.replace(chain, fate.problem)
        rewriter.finish()
        part.recompile()


def _decide(product: Node, dataflow: Dataflow, tune: bool) -> tuple[Fate, Chain | None]:
    """Takes the longest chain that can run. With dynamic shapes, the sizes of the first call decide."""
    layer = _layer_name(product)
    try:
        bare = _bare_problem(product)
    except UnsupportedProblem as error:
        return Fate(layer, None, str(error)), None
    device = example(product).device
    if reason := refusal(bare, device):
        return Fate(layer, bare, reason), None
    for chain in chains(product, dataflow):
        problem = bare
        if chain.fused:
            operands = tuple(_operand_type(operand, product) for operand in chain.operands)
            problem = replace(bare, epilogue=chain.epilogue, operands=operands)
        if refusal(problem, device) is None:
            break
    if reason := slower_than_torch(problem, device, tune):
        return Fate(layer, problem, reason), None
    return Fate(layer, problem, fused=chain.fused), chain


def _bare_problem(product: Node) -> Problem:
    call = TorchCall.of(product.target, product.args, product.kwargs)
    if not all(map(is_plain_tensor, (product, *call.tensors))):
        raise UnsupportedProblem(NOT_PLAIN)
    shapes = [hints(example(tensor).shape) for tensor in call.tensors]
    if any(None in shape for shape in shapes):
        raise UnsupportedProblem("a size depends on data")
    geometry = map_aggregate(call.geometry, lambda arg: int(example(arg)) if isinstance(arg, Node) else arg)
    # The result's dtype is autocast's, where that is on.
    return replace(call, geometry=geometry).problem(shapes, example(product).dtype, channels_last=True)


def _operand_type(operand: Operand, product: Node) -> TensorType:
    value, result = example(operand.node), example(product)
    if operand.role == "tensor":
        shape = tuple(value.shape)
    else:
        shape = channel_shape(value.numel() if operand.role == "channels" else result.shape[1], result.ndim)
    dtype = value.dtype if operand.role in ("tensor", "channels") else torch.float32
    return TensorType(hints(shape), dtype_name(dtype))  # type: ignore[arg-type]


def _layer_name(node: Node) -> str:
    """The module's path, from Dynamo's `L['self']._modules['stages'][0].conv`; or the node's name."""
    stack = list(node.meta.get("nn_module_stack", {}).values())
    path, kind = stack[-1] if stack else ("", object)
    names = [word for word in re.findall(r"\w+", path)[2:] if word not in ("_modules", "getattr")]
    own = issubclass(kind, torch.nn.Linear | torch.nn.modules.conv._ConvNd) and names
    return ".".join(names if own else [*names, node.name])
