"""Results: what an epilogue writes."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from ..stored import stored
from .tree import GATE, Epilogue, Expr


@stored("result")
@dataclass(frozen=True)
class Result:
    """An expression, and the type that it is rounded to."""

    expression: Expr
    dtype: str

    def __post_init__(self) -> None:
        if not isinstance(self.expression, Expr):
            raise ValueError(f"epilogue must hold expressions, not {self.expression!r}")

    @classmethod
    def of(cls, given: "Result | Expr", dtype: str) -> "Result":
        """A bare expression is a result in the problem's own type."""
        return given if isinstance(given, Result) else cls(given, dtype)

    def shortest(self, dtype: str) -> "Result | Expr":
        """The reverse of `of`."""
        return self.expression if self == Result(self.expression, dtype) else self

    def substitute(self, replacements: dict[Expr, Expr]) -> "Result":
        return replace(self, expression=self.expression.substitute(replacements))


Results = tuple[Result, ...]


def expressions_of(results: Iterable[Result | Expr]) -> Epilogue:
    return tuple(each.expression if isinstance(each, Result) else each for each in results)


def reads_gate(results: Iterable[Result | Expr]) -> bool:
    """Such results pair each of the first half of the product's channels with its twin in the second half."""
    return any(GATE in expression.nodes() for expression in expressions_of(results))
