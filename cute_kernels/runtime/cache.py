"""Bound plans, kept so that a warm call plans nothing."""

import os
import threading
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from ..errors import UnsupportedProblem
from ..layouts.linear import VECTOR_BYTES
from ..problems.tasks import Task
from .active import active_driver
from .binding import bind

CAPACITY = 4096

_plans: dict[Hashable, Any] = {}
_writing = threading.Lock()

# The dict behind os.environ, whose own `get` would be a tenth of a warm call.
_environment = vars(os.environ)["_data"].get
_SWITCHES = (b"CUTE_KERNELS_REGISTRY", b"CUTE_KERNELS_JIT", b"CUTE_KERNELS_PDL")

recall = _plans.get  # one dict lookup is atomic, so readers take no lock


def remember(key: Hashable, value: Any) -> None:
    """When the cache is full, the oldest entry goes."""
    with _writing:
        _plans[key] = value
        if len(_plans) > CAPACITY:
            del _plans[next(iter(_plans))]


def forget_plans() -> None:
    """Makes the next calls ask the registry again, as they should after tuning."""
    with _writing:
        _plans.clear()


def plan_key(what: Hashable, tensors: Sequence[torch.Tensor]) -> Hashable:
    """All that `bind` depends on, given a value that settles the task for tensors of these shapes and dtypes."""
    key = [what, active_driver(), *map(_environment, _SWITCHES)]
    try:
        for tensor in tensors:
            key += tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % VECTOR_BYTES
    except RuntimeError as error:
        raise UnsupportedProblem("the kernels take dense tensors, not sparse or nested ones") from error
    return tuple(key)


def run(task: Task, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    key = plan_key(task, inputs)
    bound = recall(key)
    if bound is None:
        bound = bind(task, inputs)
        remember(key, bound)
    return bound(inputs)
