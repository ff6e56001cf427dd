"""Measures what a call costs the host, with a driver that does nothing. Needs no GPU.

A warm call is compared with an empty torch.library op of the same schema. Planning is timed for new shapes, and for
shapes with ten times the elements. The exit status is 1 if a warm call costs more than three empty ops.
"""

import statistics
import sys
import time
import timeit
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from rich import print
from rich.table import Table

import cute_kernels as ck
from cute_kernels import planning
from cute_kernels.architectures import DEFAULT_ARCHITECTURE, Gpu
from cute_kernels.problems import Problem
from cute_kernels.problems.tasks import Forward
from cute_kernels.runtime.active import use_driver

GPU = Gpu.named(DEFAULT_ARCHITECTURE)
LIMIT = 3.0
ROUNDS, CALLS = 60, 200


class IdleDriver:
    """Allocates results, as the real driver does, and nothing more."""

    def describe(self, device: torch.device) -> Gpu:
        return GPU

    def empty(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def enter(self, device: torch.device) -> tuple[int, object]:
        return 0, None

    def resident_clusters(self, kernel: object, geometry: Any) -> int:
        return GPU.sm_count // geometry.cluster

    def _nothing(self, *arguments: Any) -> None:
        pass

    leave = load = encode = repoint = launch = _nothing


def empty_op(library: torch.library.Library, name: str) -> Callable[..., Any]:
    """An op with the schema of ours, whose kernel returns at once."""
    library.define(str(getattr(torch.ops.cute_kernels, name).default._schema).removeprefix("cute_kernels::"))
    library.impl(name, lambda *arguments: [], "CompositeExplicitAutograd")
    return getattr(torch.ops.host_overhead, name).default


def best_microseconds(*calls: Callable[[], Any]) -> list[float]:
    """Rounds are interleaved, so that a busy spell of the machine falls on every contender."""
    for call in calls:
        call()
    rounds = [[timeit.timeit(call, number=CALLS) for call in calls] for _ in range(ROUNDS)]
    return [min(times) / CALLS * 1e6 for times in zip(*rounds)]


def warm_calls() -> dict[str, list[float]]:
    def tensor(*shape: int) -> torch.Tensor:
        layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
        return torch.empty(shape, dtype=torch.bfloat16, memory_format=layout)

    x, w, b, rows, matrix = tensor(2, 64, 8, 8), tensor(64, 64, 3, 3), tensor(64), tensor(128, 64), tensor(64, 64)
    conv2d, linear = ck.conv2d, ck.linear
    library = torch.library.Library("host_overhead", "DEF")
    no_conv, no_linear = empty_op(library, "conv"), empty_op(library, "linear")
    options = ([1, 1], [1, 1, 1, 1], [1, 1], [0, 0], 1, False, True)
    with use_driver(IdleDriver()):
        return {
            "conv2d": best_microseconds(
                lambda: conv2d(x, w, padding=1), lambda: no_conv(x, w, None, None, [], None, None, False, *options)
            ),
            "conv2d + bias + residual + ReLU": best_microseconds(
                lambda: conv2d(x, w, b, padding=1, residual=x, activation="relu"),
                lambda: no_conv(x, w, b, x, [], "relu", None, False, *options),
            ),
            "linear + bias": best_microseconds(
                lambda: linear(rows, matrix, b), lambda: no_linear(rows, matrix, b, None, [], None, None, False)
            ),
        }


def planning_milliseconds(problem: Problem, scale: int) -> float:
    """The median CPU time over 15 batch sizes, each planned for the first time."""
    times = []
    for extra in range(15):
        task = Forward(replace(problem, input=((problem.input[0] + extra) * scale, *problem.input[1:])))
        start = time.thread_time()
        planning.plan(task, GPU)
        times.append(time.thread_time() - start)
    return statistics.median(times) * 1e3


def main() -> int:
    calls = Table("warm call", "ours (us)", "empty op (us)", "ratio")
    timings = warm_calls()
    for name, (ours, empty) in timings.items():
        calls.add_row(name, f"{ours:.1f}", f"{empty:.1f}", f"{ours / empty:.2f}")
    plans = Table("planning", "new shape (ms)", "ten times larger (ms)")
    problems: dict[str, Problem] = {
        "conv2d 3x3": ck.ConvProblem((32, 128, 28, 28), (128, 128, 3, 3), padding=1),
        "conv2d stem": ck.ConvProblem((32, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3),
        "linear": ck.LinearProblem((2048, 4096), (4096, 4096)),
    }
    for name, problem in problems.items():
        plans.add_row(name, *(f"{planning_milliseconds(problem, scale):.2f}" for scale in (1, 10)))
    print(calls, plans)
    return int(any(ours > LIMIT * empty for ours, empty in timings.values()))


if __name__ == "__main__":
    sys.exit(main())
