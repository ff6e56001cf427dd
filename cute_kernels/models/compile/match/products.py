"""Finds the convolutions and matrix products of a graph, and states each as a call of our forward op."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ....epilogue import ACCUMULATOR, GATE, Expr
from ....errors import InvalidProblem, UnsupportedProblem
from ....ops.arguments import problem_of
from ....ops.call import ConvOptions, LinearOptions, Options
from ....ops.library import INPUT_GRADIENT
from ....problems import Problem
from ....problems.tensor_type import DTYPE_BYTES, TensorType, with_rank
from ....runtime.binding import dtype_name
from ..graph.axes import Axes, Part, own_axes, shape_from
from ..graph.nodes import (
    Extent,
    Shape,
    arguments,
    example,
    extents,
    first_input,
    hints,
    is_cast,
    operation,
    shape_of,
    sole_user,
)
from ..graph.views import base_of, is_reshape


def geometry_of(node: Node) -> ConvOptions:
    """The options of torch's `convolution`, or of its gradient. A dynamic number among them is fixed, with a guard."""
    given, rank = arguments(node), len(shape_of(arguments(node)["weight"])) - 2

    def per_axis(name: str) -> tuple[int, ...]:
        hints(map(example, given[name]))
        return tuple(int(example(each)) for each in given[name]) * (rank // len(given[name]))

    padding = tuple(side for side in per_axis("padding") for _ in range(2))
    extra = per_axis("output_padding") if given["transposed"] else (0,) * rank
    groups = int(example(given["groups"]))
    return ConvOptions(per_axis("stride"), padding, per_axis("dilation"), extra, groups, given["transposed"], True)


class Feeding(NamedTuple):
    """Work fused in front of a convolution: a prologue with its operands, and a concatenation."""

    tree: Expr = ACCUMULATOR
    operands: tuple[Node, ...] = ()
    parts: tuple[Node, ...] = ()  # the two that are read in place of their `cat`
    scales: tuple[tuple[int, ...], ...] = ()  # by which each of those is upsampled, if one is


UNFED = Feeding()


@dataclass(frozen=True)
class Product:
    nodes: tuple[Node, ...]  # the op, then a linear layer's reshape and bias; the last holds the result
    input: Node
    weight: Node  # for a matrix product, the right-hand factor
    bias: Node | None
    geometry: ConvOptions | None = None
    halves: tuple[Node, Node] | None = None  # of the result's channels, when one half is to gate the other
    doubled: tuple[bool, ...] = ()  # the axes whose upsampling is folded into the weight
    feeding: Feeding = UNFED
    is_correction: bool = False
    shuffle: int = 0  # the factor of a pixel shuffle that the op does as it stores

    @property
    def is_fed(self) -> bool:
        return self.feeding != UNFED

    @property
    def absorbed(self) -> tuple[str, ...]:
        """The names of the steps that are fused in front of the product, for a report."""
        tree, _, parts, scales = self.feeding
        steps = {"upsample": self.doubled or scales, "cat": parts, "prologue": tree != ACCUMULATOR}
        return tuple(name for name, present in steps.items() if present)

    @property
    def is_restated(self) -> bool:
        """Whether the op's axes differ from the product's: after a shuffle, or for a linear run as a 1D convolution."""
        return bool(self.shuffle) or (self.is_fed and not self.geometry)

    def op_axes(self, shape: Shape) -> Axes:
        """The axis labels that the op uses for a tensor of this shape, which broadcasts against the product."""
        if not self.is_restated:
            return own_axes(with_rank(shape, self.result.ndim))[self.result.ndim - len(shape) :]
        samples, *others = own_axes(shape := with_rank(shape, self.result.ndim))
        if not self.shuffle:
            return samples, others[-1], sum(others[:-1], ())
        if shape[1] == 1:
            return samples, (), others[1], (), others[2]
        factor = self.shuffle
        channels = (Part(1, factor**2, shape[1] // factor**2),) if shape[1] > factor**2 else ()
        return samples, (Part(1, 1, factor), *channels), others[1], (Part(1, factor, factor),), others[2]

    @property
    def weight_shape(self) -> Shape:
        if self.shuffle:
            outputs, inputs, height, width = shape_of(self.weight)
            return inputs, outputs // self.shuffle, height, self.shuffle, width
        if not (self.doubled and self.geometry):
            return shape_of(self.weight)
        (outputs, inputs, *taps), groups = shape_of(self.weight), self.geometry.groups
        doubled_taps = 2 if self.is_correction else 4
        return (
            inputs * groups,
            outputs // groups,
            *(doubled_taps if twice else own for own, twice in zip(taps, self.doubled)),
        )

    @property
    def correction(self) -> "Product":
        """With upsampling folded, the small extra product that makes up for rounding the summed taps."""
        assert self.geometry is not None and self.geometry.padding is not None
        padding = tuple(side - self.doubled[position // 2] for position, side in enumerate(self.geometry.padding))
        return replace(self, bias=None, geometry=self.geometry._replace(padding=padding), is_correction=True)

    @property
    def prologue_shapes(self) -> list[Shape]:
        image = self.input_shape
        per_sample = (len(shape) == len(image) and shape[0] != 1 for shape in map(shape_of, self.feeding.operands))
        return [(image[0] if each else 1, image[self.channel_axis]) for each in per_sample]

    @property
    def roots(self) -> dict[Node, Expr]:
        """The nodes at which an epilogue starts, each with its leaf: ACCUMULATOR or GATE."""
        return dict(zip(self.halves, (ACCUMULATOR, GATE))) if self.halves else {self.nodes[-1]: ACCUMULATOR}

    @property
    def result(self) -> Any:
        """The fake tensor whose shape an epilogue has."""
        return example(next(iter(self.roots)))

    @property
    def shape(self) -> Shape:
        return extents(self.result.shape)

    def shape_of_statistic(self, over: str) -> Shape:
        """The shape, on the product's axes, of what a reduction over the batch, the pixels or the channels gives."""
        channel, rank = self.channel_axis, len(self.shape)
        kept = {"batch": {channel}, "pixels": {0, channel}, "channels": set(range(rank)) - {channel}}[over]
        return tuple(extent if axis in kept else 1 for axis, extent in enumerate(self.shape))

    @property
    def is_gradient(self) -> bool:
        return self.nodes[0].target in INPUT_GRADIENT

    @property
    def channel_axis(self) -> int:
        return 1 if self.geometry else self.result.ndim - 1

    @property
    def channels(self) -> Extent:
        return self.shape[self.channel_axis]

    @property
    def options(self) -> Options:
        if self.is_fed and not self.geometry:
            return ConvOptions((1,), (0, 0), (1,), (0,), 1, False, True)
        return self.geometry or LinearOptions(transposed=is_row_major(self.weight))

    @property
    def input_shape(self) -> Shape:
        shape = shape_of(self.input)
        return shape if self.geometry else (*shape_of(self.nodes[-1])[:-1], shape[-1])

    def problem(self, **fusion: Any) -> Problem:
        """Raises UnsupportedProblem for one that only torch can run."""
        input, weight = (hints(example(node).shape) for node in (self.input, self.weight))
        if not self.geometry:
            input = (*hints(self.result.shape[:-1]), input[-1])
            weight = weight[-2:] if self.options.transposed else weight[:-3:-1]
            if self.is_fed:
                input, weight = shape_from(self.op_axes(input)), (*weight, 1)
        elif self.doubled or self.shuffle:
            input, weight = (*input[:3], 1, input[3]) if self.shuffle else input, self.weight_shape
        if self.feeding.tree != ACCUMULATOR:
            shapes = ((1 if samples == 1 else input[0], input[1]) for samples, _ in self.prologue_shapes)
            types = tuple(TensorType(shape, "float32") for shape in shapes)
            fusion |= {"prologue": self.feeding.tree, "prologue_operands": types}
        if self.feeding.parts:
            fusion |= {"cat_at": shape_of(self.feeding.parts[0])[1], "cat_scales": self.feeding.scales}
        bias = self.bias is not None and not self.halves
        return checked_problem(input, weight, self.result.dtype, self.options, bias=bias, **fusion)


def checked_problem(input: Shape, weight: Shape, dtype: torch.dtype, options: Options, **fusion: Any) -> Problem:
    if dtype_name(dtype) not in DTYPE_BYTES:
        raise UnsupportedProblem(f"the kernels take {', '.join(DTYPE_BYTES)}, not {dtype_name(dtype)}")
    try:
        return problem_of(input, weight, dtype, options, **fusion)
    except InvalidProblem as error:
        raise UnsupportedProblem(str(error)) from None


def is_row_major(matrix: Node) -> bool:
    return hints(example(matrix).stride())[-1] == 1 and not _is_transpose(matrix)


def _is_transpose(matrix: Node) -> bool:
    """Whether a single row or column is transposed. Its strides fit both orders, so only the node can tell."""
    return operation(matrix) == "permute" and 1 in shape_of(matrix)[-2:]


def is_product(node: Node) -> bool:
    if operation(node) == "bmm":  # a linear layer with a frozen weight, whose input's rows cannot be merged in place
        weight: Any = node.args[1]
        return example(base_of(weight)).ndim == 2 and _repeats(weight) and node.target is torch.ops.aten.bmm.default
    aten = torch.ops.aten
    return node.target in (aten.convolution.default, aten.mm.default, aten.addmm.default, *INPUT_GRADIENT)


def _repeats(matrices: Node) -> bool:
    count, stride = shape_of(matrices)[0], example(matrices).stride(0)
    return count == 1 or (count != 0 and isinstance(stride, int) and stride == 0)


def product_at(node: Node) -> Product | str:
    """The product, or the reason why our op cannot state it."""
    given = arguments(node)
    for value in map(example, (node, *node.all_input_nodes)):
        if isinstance(value, torch.Tensor) and value.layout != torch.strided:
            return "the kernels take dense tensors"
        if free_unbacked_symbols(value):
            return "a size depends on data"
    if operation(node) == "convolution":
        return Product((node,), given["input"], given["weight"], given["bias"], geometry_of(node))
    if node.target is INPUT_GRADIENT.conv:
        return _data_gradient(node) or "it is no transposed convolution of fixed padding"
    if given.get("transposed"):
        return "it is the gradient of a layer whose weight is transposed"
    if operation(node) != "addmm":
        return _with_rest_of_layer(Product((node,), node.args[0], node.args[1], None))  # type: ignore[arg-type]
    if not given.get("alpha", 1) == given.get("beta", 1) == 1:
        return "addmm scales its terms"
    if shape_of(given["self"]) != shape_of(node)[1:]:
        return "its bias is not one value for each channel"
    return _with_rest_of_layer(Product((node,), given["mat1"], given["mat2"], given["self"]))


def _with_rest_of_layer(product: Product) -> Product:
    """Extends a matrix product with the reshape and the bias add that torch puts after it in a linear layer."""
    result = product.nodes[-1]
    user = sole_user(result)
    if user and is_reshape(user) and shape_of(user)[-1:] == shape_of(result)[-1:]:
        product, result, user = replace(product, nodes=(*product.nodes, user)), user, sole_user(user)
    if user and user.target is torch.ops.aten.add.Tensor and not (product.bias or product.is_gradient or user.kwargs):
        bias = user.args[1]
        alike = isinstance(example(bias), torch.Tensor) and example(bias).dtype == example(result).dtype
        if alike and bias is not result and shape_of(bias) == shape_of(result)[-1:]:  # type: ignore[arg-type]
            return replace(product, nodes=(*product.nodes, user), bias=bias)  # type: ignore[arg-type]
    return product


def _data_gradient(node: Node) -> Product | None:
    """A dgrad as a forward product: a transposed convolution, or the reverse, padded to the input's size."""
    gradient, weight, _, *options = node.args
    forward = ConvOptions(*options)  # type: ignore[arg-type]
    sides = forward.padding or ()
    if not sides or not forward.channels_last:
        return None
    images = (shape_of(each)[2:] for each in ((gradient, node) if forward.transposed else (node, gradient)))  # type: ignore[arg-type]
    per_axis = zip(*images, shape_of(weight)[2:], forward.stride, forward.dilation, strict=True)  # type: ignore[arg-type]
    spare = [
        large + sum(sides[2 * axis : 2 * axis + 2]) - (small - 1) * stride - (taps - 1) * dilation - 1
        for axis, (large, small, taps, stride, dilation) in enumerate(per_axis)
    ]
    if not all(isinstance(rows, int) and 0 <= rows < stride for rows, stride in zip(extents(spare), forward.stride)):
        return None
    extra = tuple(0 if forward.transposed else int(rows) for rows in spare)
    geometry = forward._replace(transposed=not forward.transposed, output_padding=extra)
    return Product((node,), gradient, weight, None, geometry)  # type: ignore[arg-type]


def statements(product: Product) -> Iterator[Product]:
    """Yields the product with its padding or gate absorbed where possible, the variant that saves most first."""
    plain = [product]
    if padded := _with_padding(product):
        # Prefer absorbing the pad only if products alone read it. Otherwise it is in memory anyway, and its source may
        # not be.
        plain.insert(0 if all(map(is_product, product.input.users)) else 1, padded)
    if halves := _halves(product):
        yield from (replace(each, halves=halves) for each in plain)
    yield from plain


def _with_padding(product: Product) -> Product | None:
    pad, geometry = product.input, product.geometry
    if is_cast(pad) and example(first_input(pad)).is_floating_point():  # autocast's
        pad = first_input(pad)
    if (
        not geometry
        or geometry.padding is None
        or geometry.transposed
        or operation(pad) != "constant_pad_nd"
        or arguments(pad).get("value", 0) != 0
    ):
        return None
    sides, spatial = list(arguments(pad)["pad"]), len(geometry.padding)
    if not all(isinstance(side, int) and side >= 0 for side in sides) or any(sides[spatial:]):
        return None
    sides += [0] * spatial
    added = [sides[last + side] for last in range(spatial - 2, -1, -2) for side in (0, 1)]  # F.pad counts from the end
    padding = tuple(map(operator.add, geometry.padding, added))
    return replace(product, input=first_input(pad), geometry=geometry._replace(padding=padding))


def _halves(product: Product) -> tuple[Node, Node] | None:
    """The two halves of the channels, if nothing else is read of the result."""
    result, axis = product.nodes[-1], product.channel_axis
    whole = shape_of(result)
    if not isinstance(whole[axis], int) or whole[axis] % 2:
        return None
    split = sole_user(result)
    if split and operation(split) in ("split", "split_with_sizes") and len(example(split)) == 2:
        parts = {item.args[1]: item for item in split.users}
        complete = len(parts) == len(split.users)
    else:
        parts = {_half_taken(user, whole[axis] // 2): user for user in result.users}
        complete = len(parts) == len(result.users)
    half = (*whole[:axis], whole[axis] // 2, *whole[axis + 1 :])
    if complete and parts.keys() == {0, 1} and all(shape_of(part) == half for part in parts.values()):
        return parts[0], parts[1]
    return None


def _half_taken(node: Node, half: int) -> int | None:
    if operation(node) != "slice" or arguments(node).get("step", 1) != 1:
        return None
    return {None: 0, 0: 0, half: 1, -half: 1}.get(arguments(node).get("start"))
