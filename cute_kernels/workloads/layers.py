"""One layer of a workload, to and from its JSON object."""

import reprlib
from dataclasses import dataclass
from math import prod
from typing import Any

from ..epilogue import ACTIVATIONS
from ..problems import MEMORY_FORMATS, ConvProblem, LinearProblem, Problem
from ..problems.tensor_type import TensorType
from .expressions import epilogue_from_json, epilogue_to_json
from .fields import dtype_named, fields_of, is_whole, one_of

DEFAULT_DTYPE = "bfloat16"
OPS = ("conv", "conv_transpose", "linear", "linear_transpose")
_REQUIRED = ("op", "input", "weight")
_CONVOLUTION = ("stride", "padding", "dilation", "output_padding", "groups", "prologue", "prologue_operands", "cat_at")
_OPTIONAL = ("bias", "residual", "activation", "epilogue", "operands", "dtype", "memory_format", "count")
_MAX_ELEMENTS = 2**48  # beyond any address space, so surely a slip of the keyboard


@dataclass(frozen=True)
class Layer:
    problem: Problem
    count: int = 1  # how often one pass of the model runs it


def op_of(problem: Problem) -> str:
    return ("conv" if isinstance(problem, ConvProblem) else "linear") + "_transpose" * problem.transposed


def layer_from_json(data: Any, dtype: str | None = None) -> Layer:
    """`dtype` serves a layer that names none. Raises a ValueError that names the field at fault."""
    fields = fields_of(data, (*_REQUIRED, *_CONVOLUTION, *_OPTIONAL), _REQUIRED)
    op = one_of("op", fields.pop("op"), OPS)
    count = fields.pop("count", 1)
    if not is_whole(count) or not 1 <= count <= _MAX_ELEMENTS:
        raise ValueError(f"count must be a whole number from 1 to 2^48, not {reprlib.repr(count)}")
    memory_format = one_of("memory_format", fields.pop("memory_format", "channels_last"), MEMORY_FORMATS)
    fields["dtype"] = dtype_named(fields.get("dtype", dtype or DEFAULT_DTYPE))
    fields.update(_fusion_from_json(fields))

    problem: Problem
    if op.startswith("linear"):
        if misplaced := [name for name in _CONVOLUTION if name in fields]:
            raise ValueError(f"{misplaced[0]} belongs to convolutions, not to a linear layer")
        problem = LinearProblem(**fields, transposed=op == "linear_transpose")
    else:
        problem = ConvProblem(**fields, transposed=op == "conv_transpose", memory_format=memory_format)
    for name, shape in (("input", problem.input), ("weight", problem.weight), ("the result", problem.product)):
        if prod(extent or 1 for extent in shape) > _MAX_ELEMENTS:
            raise ValueError(f"{name} of shape {reprlib.repr(list(shape))} has more than 2^48 elements")
    return Layer(problem, count)


def layer_to_json(layer: Layer) -> dict[str, Any]:
    problem = layer.problem
    fields: dict[str, Any] = {"op": op_of(problem), "input": problem.input, "weight": problem.weight}
    if isinstance(problem, ConvProblem):
        padding = [before if before == after else [before, after] for before, after in problem.padding]
        fields |= {"stride": problem.stride, "padding": padding, "dilation": problem.dilation, "groups": problem.groups}
        if problem.transposed:
            fields["output_padding"] = problem.output_padding
        fields["memory_format"] = problem.memory_format
        if problem.prologue is not None:
            fields["prologue"] = epilogue_to_json((problem.prologue,))
            fields["prologue_operands"] = [{"shape": tensor.shape} for tensor in problem.prologue_operands]
        if problem.cat_at:
            fields["cat_at"] = problem.cat_at
    fields |= {"dtype": problem.dtype, "bias": problem.bias}
    if problem.residual is not False:
        fields["residual"] = problem.residual
    if problem.activation:
        fields["activation"] = problem.activation
    if problem.epilogue:
        fields["epilogue"] = epilogue_to_json(problem.epilogue)
    if problem.operands:
        fields["operands"] = [{"shape": tensor.shape, "dtype": tensor.dtype} for tensor in problem.operands]
    return {**fields, "count": layer.count}


def _fusion_from_json(fields: dict[str, Any]) -> dict[str, Any]:
    fusion: dict[str, Any] = {}
    if not isinstance(fields.get("residual", False), bool | list):
        raise ValueError(f"residual must be true, false or a shape, not {reprlib.repr(fields['residual'])}")
    if "activation" in fields:
        fusion["activation"] = one_of("activation", fields["activation"], tuple(ACTIVATIONS))
    if "epilogue" in fields:
        fusion["epilogue"] = epilogue_from_json(fields["epilogue"])
    if "prologue" in fields:
        trees = epilogue_from_json(fields["prologue"], "prologue")
        fusion["prologue"] = trees[0] if len(trees) == 1 else trees
    for name, dtype in (("operands", fields["dtype"]), ("prologue_operands", "float32")):
        if name in fields:
            if not isinstance(fields[name], list):
                raise ValueError(f"{name} must be a list, not {reprlib.repr(fields[name])}")
            fusion[name] = [_operand(name, *item, dtype) for item in enumerate(fields[name])]
    return fusion


def _operand(field: str, position: int, data: Any, dtype: str) -> TensorType:
    try:
        fields = fields_of(data, ("shape", "dtype"), ("shape",))
        shape = fields["shape"]
        if not isinstance(shape, list) or not all(is_whole(extent) and extent >= 0 for extent in shape):
            raise ValueError(f"shape must be a list of whole numbers, not {reprlib.repr(shape)}")
        return TensorType(tuple(shape), dtype_named(fields.get("dtype", dtype)))
    except ValueError as error:
        raise ValueError(f"{field}, x{position}: {error}") from error
