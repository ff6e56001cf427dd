"""The text in which an epilogue crosses an op's schema, which cannot hold a tree. Exported programs store it."""

import json
from contextlib import suppress
from functools import lru_cache

from ..errors import InvalidProblem
from ..stored import from_json, to_json
from .results import Result
from .tree import Expr


@lru_cache(maxsize=1024)
def encode_epilogue(epilogue: tuple[Expr | Result, ...]) -> str:
    return json.dumps(to_json(epilogue), separators=(",", ":"))


@lru_cache(maxsize=1024)
def decode_epilogue(text: str) -> tuple[Expr | Result, ...]:
    with suppress(ValueError):
        epilogue = from_json(json.loads(text))
        if isinstance(epilogue, tuple) and all(isinstance(each, Expr | Result) for each in epilogue):
            return epilogue
    raise InvalidProblem(f"epilogue must be a function, not {text!r}")
