"""Bound plans, kept so that a warm call plans nothing."""

import os
import threading
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from ..errors import UnsupportedProblem
from ..layouts.linear import VECTOR_BYTES
from .active import active_driver

CAPACITY = 4096  # entries in each of the two generations, `_recent` and `_older`


class _Recent(dict[Hashable, Any]):
    """The newer generation of the cache. A hit is one dict lookup, and a miss promotes the entry from `_older`."""

    def __missing__(self, key: Hashable) -> Any:
        with _writing:
            value = _older.pop(key, None)
            if value is not None:
                _keep(key, value)
            return value


_recent = _Recent()
_older: dict[Hashable, Any] = {}
_writing = threading.Lock()

# Reads the dict behind os.environ, because `os.environ.get` would cost a tenth of a warm call.
_environment = vars(os.environ)["_data"].get
_SWITCHES = (b"CUTE_KERNELS_REGISTRY", b"CUTE_KERNELS_JIT", b"CUTE_KERNELS_PDL", b"CUTE_KERNELS_REUSE")

recall = _recent.__getitem__  # None for an unknown key. It is atomic, so a hit takes no lock


def remember(key: Hashable, value: Any) -> None:
    with _writing:
        _keep(key, value)


def _keep(key: Hashable, value: Any) -> None:
    """Stores an entry. A full `_recent` first replaces `_older`, which evicts what went unused for a generation."""
    if len(_recent) >= CAPACITY:
        _older.clear()
        _older.update(_recent)
        _recent.clear()
    _recent[key] = value


def forget_plans() -> None:
    """Makes the next calls ask the registry again, as they should after tuning."""
    with _writing:
        _recent.clear()
        _older.clear()


def plan_key(what: Hashable, tensors: Sequence[torch.Tensor]) -> Hashable:
    """A key of all that `bind` depends on. `what`, with the tensors' shapes and dtypes, must determine the task."""
    key = [what, active_driver(), *map(_environment, _SWITCHES)]
    try:
        for tensor in tensors:
            key += tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % VECTOR_BYTES
    except RuntimeError as error:
        raise UnsupportedProblem("the kernels take dense tensors, not sparse or nested ones") from error
    return tuple(key)
