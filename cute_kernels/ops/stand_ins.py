"""When a kernel cannot be compiled, one that differs only in how it gets the epilogue's numbers stands in.

So a registry that was built for fixed numbers, or for changing ones, serves a process whatever values it meets first.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..epilogue import Epilogue, constant, scalar
from ..epilogue.results import Result, expressions_of
from ..epilogue.text import decode_epilogue, encode_epilogue
from ..errors import KernelNotFound
from ..runtime.cache import plan_key
from . import launching
from .call import Call, split_scalars
from .tracing.numbers import host_scalars, with_constants, with_scalars

T = TypeVar("T")

_MOST_SCALARS = 256  # more than tracing can give, and well within a launch's 4 KB of parameters


def forward(run: Callable[[Call], T], call: Call) -> T:
    """If no form of the epilogue is there, the error's command builds the one that serves all values."""
    if call.epilogue is None:
        return run(call)

    def attempt(text: str, operands: Sequence[Tensor]) -> T:
        return run(call if text is call.epilogue else call._replace(epilogue=text, operands=operands))

    return _first_found(attempt, call.epilogue, call.operands, call.options, (call.weight,), blame_general=True)


def pointwise(inputs: list[Tensor], expression: str, *result: Any) -> Tensor:
    """A compiled graph's backward pass keeps its scalars, whichever form served its forward pass."""

    def attempt(text: str, operands: Sequence[Tensor]) -> Tensor:
        return launching.pointwise(list(operands), text, *result)

    return _first_found(attempt, expression, inputs, None, (), blame_general=False)


def _first_found(
    attempt: Callable[[str, Sequence[Tensor]], T],
    given: str,
    operands: Sequence[Tensor],
    options: Hashable,
    weights: Sequence[Tensor],
    blame_general: bool,
) -> T:
    errors: dict[str, KernelNotFound] = {}
    if not _lacking(given):
        try:
            return attempt(given, operands)
        except KernelNotFound as error:
            errors[given] = error
    layer = plan_key(options, weights)
    operands, scalars = split_scalars(operands, given)
    others = _forms(given, tuple([float(each).hex() for each in scalars]))
    forms = {given: scalars} | {text: numbers for text, numbers in others.items() if text != given}
    for text in sorted(forms, key=lambda text: layer in _lacking(text)):
        if text not in errors:
            try:
                results = attempt(text, (*operands, *forms[text]))
            except KernelNotFound as error:
                errors[text] = error
            else:
                _lacking(text).discard(layer)
                errors.clear()  # their tracebacks hold this frame, and so the tensors
                return results
        _lacking(text).add(layer)
    raise errors[next(iter(others)) if blame_general else given]


@lru_cache(maxsize=1024)
def _lacking(text: str) -> set[Hashable]:
    """The layers that did not find this form's kernel. It only orders the attempts, since a miss is slow."""
    return set()


@lru_cache(maxsize=1024)
def _forms(text: str, numbers: tuple[str, ...]) -> dict[str, Sequence[Tensor]]:
    """Epilogues that compute the same, with their scalars. The first is the most general."""
    results, values = decode_epilogue(text), [float.fromhex(number) for number in numbers]

    def encoded(epilogue: Epilogue) -> str:
        pairs = zip(results, epilogue, strict=True)
        return encode_epilogue(
            tuple(replace(old, expression=new) if isinstance(old, Result) else new for old, new in pairs)
        )

    constants = {scalar(position): constant(value) for position, value in enumerate(values)}
    literal = tuple(expr.substitute(constants) for expr in expressions_of(results))
    simplified = with_constants(expressions_of(results), values)
    general, passed = with_scalars(simplified)
    with torch.inference_mode(False):  # these outlive the call, and autograd may save them
        forms = {encoded(general): host_scalars(passed)} if len(passed) <= _MOST_SCALARS else {}
    return forms | {encoded(simplified): (), encoded(literal): ()}
