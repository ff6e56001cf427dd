"""`tune=True`: tunes a layer in the middle of a user's program, which must notice nothing but the delay."""

import functools
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from ..architectures import Gpu
from ..errors import KernelNotFound, UnsupportedProblem
from ..problems.tasks import ProductTask
from ..registry import Registry
from ..registry.files import Unusable
from ..registry.records import unsaved
from ..runtime.cache import forget_plans
from ..workloads.descriptions import describe_task
from .timer import GraphClock, Timer
from .tuner import Outcome, measure

CANDIDATES = 6

_one_at_a_time = threading.Lock()
# Tasks that this process failed to tune: the reason why no plan can be trusted, or None if memory ran out.
_failures: dict[tuple[Path, ProductTask, Gpu], str | None] = {}


def can_time(device: torch.device) -> bool:
    """Whether timing is possible now. It waits for the GPU, which is forbidden during a graph capture."""
    return not (device.type == "cuda" and torch.cuda.is_current_stream_capturing())


def known_fault(task: ProductTask, gpu: Gpu, registry: Registry) -> str | None:
    """What was wrong, if this process checked the task and found no plan right."""
    return _failures.get((registry.path, task, gpu))


def unrecorded_findings() -> list[str]:
    """The outcomes of tuning that only this process knows, for the keys of caches that depend on tuning."""
    return [*map(repr, _failures.items()), *map(repr, unsaved.copy().values())]


def tune_once(task: ProductTask, gpu: Gpu, registry: Registry, device: torch.device) -> None:
    """Tunes the task, unless it is already tuned, was already tried, or a graph is being captured."""
    key = registry.path, task, gpu
    with _one_at_a_time:
        if not task.macs or key in _failures or registry.tuned(task, gpu) or not can_time(device):
            return
        try:
            # Fake tensors, autocast, a compiler's context and every other mode belong to a thread. A new one has none.
            with ThreadPoolExecutor(1) as thread:
                outcome = thread.submit(_measure, task, registry, device).result()
        except (KernelNotFound, UnsupportedProblem):
            return  # the layer's own call raises it
        except torch.OutOfMemoryError:
            _failures[key] = None
            _warn(f"too little GPU memory is free to tune {describe_task(task)}, so it runs untuned")
            return
        if outcome.tuned is None:
            _failures[key] = f"every plan gave a wrong result: {next(iter(outcome.wrong.values()))}"
        else:
            try:
                registry.tunings.put(outcome.tuned)
            except (OSError, Unusable) as error:
                registry.tunings.keep_unsaved(outcome.tuned)
                reason = getattr(error, "strerror", None) or error  # with no file's name, so that it is said once
                _warn(f"cannot write to the registry {registry.path} ({reason}); the next process will tune again")
        forget_plans()
        for choice, fault in outcome.wrong.items():
            _warn(f"WRONG RESULT for {describe_task(task)} from {choice}, which will not be used: {fault}")


def _measure(task: ProductTask, registry: Registry, device: torch.device) -> Outcome:
    # A capture writes to the state of torch's generator. If the user has captured a graph in inference mode, that state
    # is an inference tensor, which only inference mode may write to.
    with torch.inference_mode(), torch.cuda.device(device if device.type == "cuda" else -1):
        return measure(task, registry, _timer(device), CANDIDATES)


@functools.cache
def _timer(device: torch.device) -> Timer:
    """One timer per device. Call this while `device` is the current one."""
    return Timer(GraphClock())


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
