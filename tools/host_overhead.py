"""Measures what a call costs the host, with a driver that does nothing. Needs no GPU.

A warm call is compared with an empty torch.library op of the same schema. The first call at a new size, which plans,
looks up and binds, is compared with a warm call of the same layer. The exit status is 1 if a warm call costs more than
three empty ops, or a new size more than 100 warm calls.
"""

import random
import statistics
import sys
import time
import timeit
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from rich import print
from rich.table import Table

import cute_kernels as ck
from cute_kernels.architectures import DEFAULT_ARCHITECTURE, Gpu
from cute_kernels.problems.tasks import Forward
from cute_kernels.problems.tensor_type import dense_strides
from cute_kernels.registry import Request, build
from cute_kernels.runtime.active import use_driver

GPU = Gpu.named(DEFAULT_ARCHITECTURE)
LIMIT, NEW_SIZE_LIMIT = 3.0, 100
ROUNDS, CALLS = 60, 200
NEW_SIZES = 60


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


def tensor(*shape: int) -> torch.Tensor:
    """A convolution's is channels-last."""
    return torch.empty_strided(shape, dense_strides(shape, channels_last=True), dtype=torch.bfloat16)


def warm_calls() -> dict[str, list[float]]:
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


def new_size(call: Callable[[torch.Tensor], Any], shape: Callable[[int], tuple[int, ...]], most: int) -> list[float]:
    """The median microseconds of a first call and of a warm one, over random sizes of a precompiled range."""
    with ck.record() as workload:
        call(tensor(*shape(most)))
    request = Request(Forward(workload.layers[0].problem), GPU.arch.name, GPU.sm_count, smallest=shape(1))
    build.precompile(ck.Registry(), [request])
    first, warm = [], []
    for size in random.Random(0).sample(range(1, most), NEW_SIZES):
        run = partial(call, tensor(*shape(size)))
        first.append(timeit.timeit(run, number=1, timer=time.thread_time))
        warm.append(timeit.timeit(run, number=20, timer=time.thread_time) / 20)
    return [statistics.median(times) * 1e6 for times in (first, warm)]


def new_sizes() -> dict[str, list[float]]:
    conv2d = partial(ck.conv2d, weight=tensor(128, 128, 3, 3), bias=tensor(128), padding=1, activation="relu")
    stem = partial(ck.conv2d, weight=tensor(64, 3, 7, 7), stride=2, padding=3)
    conv1d = partial(ck.conv1d, weight=tensor(256, 256, 7), bias=tensor(256), padding=3)
    linear = partial(ck.linear, weight=tensor(4096, 4096))
    converted = ck.convert(torch.nn.Conv1d(256, 256, 7, padding=3).bfloat16().eval(), strict=True)
    with use_driver(IdleDriver()), torch.no_grad():
        return {
            "conv2d + bias + ReLU, batch 1 to 64": new_size(conv2d, lambda n: (n, 128, 28, 28), 64),
            "conv2d stem, batch 1 to 64": new_size(stem, lambda n: (n, 3, 64, 64), 64),
            "conv1d + bias, length 1 to 16,384": new_size(conv1d, lambda n: (1, 256, n), 16384),
            "the same, converted": new_size(converted, lambda n: (1, 256, n + 1), 16383),
            "linear, 1 to 2,048 rows": new_size(linear, lambda n: (n, 4096), 2048),
        }


def main() -> int:
    calls, firsts = (
        Table("warm call", "ours (us)", "empty op (us)", "ratio"),
        Table("new size", "first call (us)", "warm call (us)", "ratio"),
    )
    over = False
    for table, timings, limit in ((calls, warm_calls(), LIMIT), (firsts, new_sizes(), NEW_SIZE_LIMIT)):
        for name, (ours, yardstick) in timings.items():
            table.add_row(name, f"{ours:.1f}", f"{yardstick:.1f}", f"{ours / yardstick:.3g}")
            over |= ours > limit * yardstick
    print(calls, firsts)
    return int(over)


if __name__ == "__main__":
    sys.exit(main())
