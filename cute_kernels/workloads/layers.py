"""One layer of a workload, to and from its JSON object."""

import reprlib
from dataclasses import dataclass
from math import prod
from typing import Any

from ..epilogue import ACTIVATIONS
from ..epilogue.text import epilogue_from_json, epilogue_to_json
from ..fields import dtype_named, fields_of, is_whole, one_of
from ..problems import MEMORY_FORMATS, ConvProblem, LinearProblem, Problem
from ..problems.sizes import Shape, resized
from ..problems.tensor_type import TensorType
from .ranges import Given, largest_of, shapes_between, smallest_input

DEFAULT_DTYPE = "bfloat16"
OPS = ("conv", "conv_transpose", "linear", "linear_transpose")
_REQUIRED = ("op", "input", "weight")
_FEED = ("prologue", "prologue_operands", "cat_at", "cat_scales")
_CONVOLUTION = ("stride", "padding", "dilation", "output_padding", "groups", *_FEED)
_OPTIONAL = ("bias", "residual", "activation", "epilogue", "operands", "dtype", "memory_format", "count")
_MAX_ELEMENTS = 2**48  # beyond any address space, so surely a slip of the keyboard


@dataclass(frozen=True)
class Layer:
    problem: Problem
    count: int = 1  # how often one pass of the model runs it
    smallest: Shape = ()  # the shape of the smallest input, if `problem` is the largest of a range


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
    given: Given = {}
    fields |= {name: largest_of(name, fields[name], given) for name in ("input", "residual") if name in fields}
    fields.update(_fusion_from_json(fields, given))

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
    return Layer(problem, count, smallest_input(problem, given))


def layer_to_json(layer: Layer) -> dict[str, Any]:
    problem = layer.problem
    shapes = shapes_between(resized(problem, layer.smallest) if layer.smallest else problem, problem)
    fields: dict[str, Any] = {"op": op_of(problem), "input": shapes["input"], "weight": problem.weight}
    if isinstance(problem, ConvProblem):
        padding = [before if before == after else [before, after] for before, after in problem.padding]
        fields |= {"stride": problem.stride, "padding": padding, "dilation": problem.dilation, "groups": problem.groups}
        if problem.transposed:
            fields["output_padding"] = problem.output_padding
        fields["memory_format"] = problem.memory_format
        if problem.prologue is not None:
            fields["prologue"] = epilogue_to_json((problem.prologue,))
            fields["prologue_operands"] = [
                {"shape": shapes[f"prologue_operands, x{i}"]} for i in range(len(problem.prologue_operands))
            ]
        if problem.cat_at:
            fields["cat_at"] = problem.cat_at
        if problem.cat_scales:
            fields["cat_scales"] = problem.cat_scales
    fields |= {"dtype": problem.dtype, "bias": problem.bias}
    if problem.residual is not False:
        fields["residual"] = problem.residual is True or shapes["residual"]
    if problem.activation:
        fields["activation"] = problem.activation
    if problem.epilogue:
        fields["epilogue"] = epilogue_to_json(problem.epilogue)
    if problem.operands:
        fields["operands"] = [
            {"shape": shapes[f"operands, x{i}"], "dtype": each.dtype} for i, each in enumerate(problem.operands)
        ]
    return {**fields, "count": layer.count}


def _fusion_from_json(fields: dict[str, Any], given: Given) -> dict[str, Any]:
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
            fusion[name] = [_operand(f"{name}, x{i}", each, dtype, given) for i, each in enumerate(fields[name])]
    return fusion


def _operand(field: str, data: Any, dtype: str, given: Given) -> TensorType:
    try:
        fields = fields_of(data, ("shape", "dtype"), ("shape",))
        dtype = dtype_named(fields.get("dtype", dtype))
    except ValueError as error:
        raise ValueError(f"{field}: {error}") from error
    shape = largest_of(field, fields["shape"], given)
    if not isinstance(shape, list) or not all(is_whole(extent) and extent >= 0 for extent in shape):
        raise ValueError(f"{field}: shape must be a list of whole numbers, not {reprlib.repr(shape)}")
    return TensorType(tuple(shape), dtype)
