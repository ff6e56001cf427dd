"""Handles the numbers in an epilogue. Each becomes a launch argument, unless its value changes the tree's shape."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...epilogue import Epilogue, Expr, apply, constant, scalar
from ...epilogue.operations import LONGEST_PRODUCT
from ...epilogue.results import operands_read
from .torch_operations import OPERATIONS, Value, outside_modes

_COMPARING = (
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
    "clamp",
    "clamp_min",
    "clamp_max",
    "hardtanh",
    "threshold",
    "hardshrink",
)
_SELECTING = ("where", "masked_fill", "full_like", "dropout")


class HostScalar(NamedTuple):
    """A number that is known only when the op runs, by its position among the tape's 0-dim host tensors."""

    position: int
    is_tensor: bool  # whether the user gave a tensor and not a number; torch's gradient at a kink differs


class Numbers:
    """Collects the numbers of a function's steps, and puts one of the epilogue's scalars in the place of each."""

    def __init__(self, operand_types: Sequence[torch.dtype]) -> None:
        self._operand_types = operand_types
        self._passed: list[float | tuple[int, torch.dtype]] = []

    def substitute(
        self, name: str, args: Sequence[Any], kwargs: dict[str, Any], tensor: Value, dtype: torch.dtype | None
    ) -> tuple[list[Any], dict[str, Any]]:
        """One step's arguments, ready to lower. `tensor` is its first traced argument, and `dtype` that one's type."""
        rounding = self._compared_in(tensor, dtype) if name in _COMPARING else torch.float64

        def one(place: int | str, item: Any) -> Any:
            if isinstance(item, HostScalar):
                self._passed.append((item.position, rounding))
            elif isinstance(item, float) and not _changes_the_tree(name, place, item):
                self._passed.append(_rounded(item, rounding))
            else:
                return item
            leaf = scalar(len(self._passed) - 1)
            return Value(leaf, writable=False) if isinstance(item, HostScalar) and item.is_tensor else leaf

        return [one(*each) for each in enumerate(args)], {key: one(key, item) for key, item in kwargs.items()}

    def renumbered(
        self, trees: Sequence[Expr]
    ) -> tuple[Epilogue, tuple[float | None, ...], tuple[tuple[int, torch.dtype], ...]]:
        """Drops the scalars that no tree uses, and numbers the rest from 0.

        Returns the trees, each scalar's value (None if it is a host scalar), and the host scalars in that order.
        """
        used = sorted({node.leaf for tree in trees for node in tree.nodes() if node.op == "scalar"})
        leaves, passed = {scalar(old): scalar(new) for new, old in enumerate(used)}, [self._passed[at] for at in used]
        return (
            tuple(tree.substitute(leaves) for tree in trees),
            tuple(each if isinstance(each, float) else None for each in passed),
            tuple(each for each in passed if isinstance(each, tuple)),
        )

    def _compared_in(self, tensor: Value, dtype: torch.dtype | None) -> torch.dtype:
        """The type that a number is rounded to before it is compared with `tensor`.

        Torch rounds it to the tensor's type, so that `mask == -1e4` matches. We do so only for an operand's stored
        values, because the kernel does not round what it computes.
        """
        types = {self._operand_types[position] for position in operands_read([tensor.expr])}
        is_stored = tensor.expr.operations <= {"operand", "neg", "abs"} and dtype in (None, *types)
        return types.pop() if is_stored else torch.float64


def _changes_the_tree(name: str, place: int | str, number: float) -> bool:
    if name == "pow":  # these become products and roots
        is_short = abs(number) == 0.5 or (number.is_integer() and abs(number) <= LONGEST_PRODUCT)
        return is_short and place in (1, "exponent")
    return number == 0 and name in (*_COMPARING, *_SELECTING)  # these spell a ReLU, whose gradient reads its result


def _rounded(number: float, dtype: torch.dtype) -> float:
    return number if dtype == torch.float64 else outside_modes(lambda: torch.tensor(number).to(dtype).item())


def with_constants(tree: Expr, numbers: Sequence[float]) -> Expr:
    """Puts these numbers in place of the tree's scalars, then folds constants and multiplies out powers."""
    terms: dict[Expr, Expr] = {}
    for node in tree.nodes():
        args: list[Any] = [terms[arg].value if terms[arg].op == "constant" else terms[arg] for arg in node.args]
        if node.op == "scalar":
            terms[node] = constant(numbers[node.leaf])
        elif node.op == "neg" and isinstance(args[0], float):
            terms[node] = constant(-args[0])
        elif node.op in ("mul", "div", "pow") and any(isinstance(arg, float) for arg in args):
            terms[node] = OPERATIONS[node.op](*args)
        else:
            terms[node] = apply(node.op, *args) if args else node
    return terms[tree]
