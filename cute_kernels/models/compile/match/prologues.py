"""Finds what a product can do to its input on the way in: pointwise work for each channel, and a `cat` of two
tensors, of which one may be upsampled.

Only what nothing else reads is taken. A tensor that is saved for a wgrad, say, is in memory anyway.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch.fx import Node

from ....epilogue import ACCUMULATOR, operand
from ....ops.tracing.torch_operations import FLOATS, Value
from ..graph.nodes import (
    arguments,
    example,
    first_input,
    is_ours,
    is_widening,
    operation,
    shape_of,
    tensor_inputs,
    unwidened,
)
from ..graph.pointwise import call_behind, fill_value, is_elementwise, lowered
from ..graph.views import base_of, is_reshape
from ..graph.walks import reachable
from .products import Feeding, Product, is_row_major
from .upsampling import before_upsampling


def fed(product: Product) -> Iterator[Product]:
    """Yields the product with a prologue or a `cat` fused in front of it, the variant that saves most first."""
    if product.halves or product.doubled or len(product.input.users) != 1:
        return
    if not product.geometry:
        yield from filter(None, [_fed_linear(product)])
        return
    longest, shortest = (_with_prologue(product, through_sums) for through_sums in (True, False))
    for plain in filter(None, [shortest] if longest == shortest else [longest, shortest]):
        yield from (replace(plain, feeding=each) for each in _joined(plain) if _can_read(plain, *each.parts))
        if plain.is_fed and _can_read(plain, plain.input):
            yield plain


def _can_read(product: Product, *images: Node) -> bool:
    return all(example(image).dtype == product.result.dtype for image in images)


def _fed_linear(product: Product) -> Product | None:
    """Fuses a scale or shift of one of our results into a linear. After other ops, Inductor fuses it for free."""
    rows = product.input
    if product.result.ndim < 3 or operation(product.nodes[0]) == "bmm" or is_row_major(product.weight):
        return None
    if not is_reshape(rows) or shape_of(image := first_input(rows)) != product.input_shape or len(image.users) != 1:
        return None
    found = _with_prologue(replace(product, input=image), through_sums=True)
    if found is None or not _can_read(found, found.input):
        return None
    return found if found.feeding.operands and is_ours(base_of(found.input)) else None


def _joined(product: Product) -> Iterator[Feeding]:
    """The ways to read a `cat` of two as its parts: with one of them as it was before upsampling, or as they are."""
    cat = product.input
    if operation(cat) != "cat" or len(cat.users) != 1 or arguments(cat).get("dim", 0) % example(cat).ndim != 1:
        return
    given = arguments(cat)["tensors"]
    if len(given) != 2 or not all(example(part).ndim > 2 and isinstance(shape_of(part)[1], int) for part in given):
        return
    # Autocast upsamples in float32, and so widens the other part too.
    parts = [part if _can_read(product, part) else unwidened(part) for part in given]
    for position, part in enumerate(given):
        small, doubled = before_upsampling(part, product.result.dtype)
        if doubled:
            own, other = tuple(1 + twice for twice in doubled), (1,) * len(doubled)
            pair, scales = ((small, parts[1]), (own, other)) if position == 0 else ((parts[0], small), (other, own))
            yield product.feeding._replace(parts=pair, scales=scales)
    yield product.feeding._replace(parts=tuple(parts))


def _with_prologue(product: Product, through_sums: bool) -> Product | None:
    """The product reading the one image from which its input is computed, with that computation as its prologue."""
    end = product.input
    nodes = reachable(end, lambda node: node.all_input_nodes if _is_computed(node, product, through_sums) else ())
    if nodes is None:
        return None
    values: dict[Node, Value | float | None] = {}
    images, operands, inside = list[Node](), list[Node](), set[Node]()
    for node in nodes:
        if not isinstance(example(node), torch.Tensor):
            return None
        if _is_computed(node, product, through_sums):
            is_alias = operation(node) == "alias"
            values[node] = (
                values[first_input(node)] if is_alias else lowered(node, values.get, ("operand", "accumulator"))
            )
            inside |= set() if _is_shared_widening(node, product) else {node}
        elif node is not end and (number := fill_value(node)) is not None:
            values[node] = number
        elif shape_of(node) == shape_of(end):
            values[node] = Value(ACCUMULATOR)
            images.append(node)
        elif example(node).dtype in FLOATS and example(node).device == product.result.device:
            values[node] = Value(operand(len(operands)))
            operands.append(node)
    result, private = values.get(end), all(node.users.keys() <= inside for node in inside - {end})
    if not (isinstance(result, Value) and private and len(images) == 1):
        return None
    return replace(product, input=images[0], feeding=Feeding(result.expr, tuple(operands)))


def _is_computed(node: Node, product: Product, through_sums: bool) -> bool:
    """Whether the prologue computes this node, and does not load it."""
    shape, dtype = shape_of(product.input), product.result.dtype
    if not isinstance(example(node), torch.Tensor) or shape_of(node) != shape or fill_value(node) is not None:
        return False
    if _is_shared_widening(node, product):
        return True
    if len(node.users) > 1 and example(node).dtype == dtype:
        return False  # it is in memory for its other readers, so the prologue starts here
    if operation(node) == "alias":
        return is_elementwise(_unaliased(node))
    # Both terms of `x * scale + x` come from one image. A sum of two is written out, and the prologue starts after it.
    images = [each for each in tensor_inputs(node) if shape_of(each) == shape]
    has_one_image = len(images) == 1 or (len(images) > 1 and (through_sums or example(node).dtype != dtype))
    return is_elementwise(node) and call_behind(node) is node and has_one_image


def _is_shared_widening(node: Node, product: Product) -> bool:
    """Whether the node is a widening cast with other readers. It stays for them; the prologue reads its source."""
    return is_widening(node) and node is not product.input and len(node.users) > 1


def _unaliased(node: Node) -> Node:
    while operation(node) == "alias":
        node = first_input(node)
    return node
