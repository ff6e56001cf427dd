"""Finds what a convolution can do to its input on the way in: pointwise work for each channel, and a `cat` of two."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from ...epilogue import ACCUMULATOR, operand
from ...epilogue.text import encode_epilogue
from ...errors import UnsupportedProblem
from ...ops.tracing.torch_operations import FLOATS, Value
from .builder import Builder
from .nodes import arguments, example, first_input, operation, require, shape_of
from .pointwise import call_behind, fill_value, is_elementwise, lowered
from .products import Feeding, Product
from .regrouping import is_widening, varies_by_channel

aten = torch.ops.aten


def fed(product: Product) -> Iterator[Product]:
    """Only what nothing else reads is taken: a tensor that is saved for a wgrad, say, is in memory anyway."""
    if not product.geometry or product.halves:
        return
    with suppress(UnsupportedProblem):
        plain = _Prologue(product).find()
        yield from _in_two_parts(plain)
        if plain.is_fed:
            yield plain


def _in_two_parts(product: Product) -> Iterator[Product]:
    cat = product.input
    if operation(cat) == "cat" and len(cat.users) == 1 and arguments(cat).get("dim", 0) % example(cat).ndim == 1:
        parts = arguments(cat)["tensors"]
        alike = all(example(part).dtype == product.result.dtype and example(part).ndim > 2 for part in parts)
        if len(parts) == 2 and alike and all(isinstance(shape_of(part)[1], int) for part in parts):
            yield replace(product, feeding=product.feeding._replace(parts=tuple(parts)))


class _Prologue:
    def __init__(self, product: Product) -> None:
        self._product, self._shape = product, shape_of(product.input)
        self._inside: set[Node] = set()
        self._images: set[Node] = set()
        self._operands: list[Node] = []

    def find(self) -> Product:
        product = self._product
        require(len(product.input.users) == 1)
        tree = self._read(product.input).expr
        require(len(self._images) == 1 and example(image := self._images.pop()).dtype == product.result.dtype)
        require(all(node.users.keys() <= self._inside for node in self._inside - {product.input}))
        # In the graph's order, not the reading's: `addcmul` and its parts must give one problem, or a recording misses.
        operands = tuple(sorted(self._operands))
        renumbered = {operand(old): operand(operands.index(node)) for old, node in enumerate(self._operands)}
        return replace(product, input=image, feeding=Feeding(tree.substitute(renumbered), operands))

    def _read(self, node: Node) -> Any:
        require(isinstance(example(node), torch.Tensor))
        if (number := fill_value(node)) is not None and node is not self._product.input:
            return number
        if shape_of(node) != self._shape:
            require(example(node).dtype in FLOATS and example(node).device == self._product.result.device)
            require(varies_by_channel(node, self._shape))
            self._operands += [node] * (node not in self._operands)
            return Value(operand(self._operands.index(node)))
        if is_widening(node) and node is not self._product.input and len(node.users) > 1:
            return self._read(first_input(node))
        # A tensor of the product's type that has other readers is where the prologue starts.
        private = len(node.users) == 1 or example(node).dtype != self._product.result.dtype
        if private and operation(node) == "alias" and is_elementwise(_unaliased(node)):
            self._inside.add(node)
            return self._read(first_input(node))
        if private and is_elementwise(node) and call_behind(node) is node and self._has_one_image(node):
            self._inside.add(node)
            return lowered(node, self._read)
        self._images.add(node)
        return Value(ACCUMULATOR)

    def _has_one_image(self, node: Node) -> bool:
        """A residual sum is left to be written out, and the prologue starts after it."""
        tensors = (each for each in node.all_input_nodes if isinstance(example(each), torch.Tensor))
        images = [each for each in tensors if shape_of(each) == self._shape]
        return len(images) == 1 or (len(images) > 1 and example(node).dtype != self._product.result.dtype)


def _unaliased(node: Node) -> Node:
    return _unaliased(first_input(node)) if operation(node) == "alias" else node


def feed_arguments(builder: Builder, product: Product) -> tuple[Any, ...]:
    """The first arguments of `conv_fed`, up to its input."""
    feeding, rank = product.feeding, len(product.input_shape)
    operands = []
    for node, shape in zip(feeding.operands, product.prologue_shapes):
        leading = ((1,) * (rank - example(node).ndim) + shape_of(node))[:2]
        matrix = builder.reshape(builder.cast(node, torch.float32), leading)
        operands.append(matrix if leading == shape else builder.call(aten.expand.default, matrix, builder.sizes(shape)))
    first, appended = feeding.parts or (product.input, None)
    prologue = None if feeding.tree == ACCUMULATOR else encode_epilogue((feeding.tree,))
    return appended, prologue, operands, first
