"""Times contenders side by side on a GPU.

Calls replay from a CUDA graph, so the host's time is not counted. They rotate through buffers that total over twice the
L2 cache, so no input is still cached when it is read again. Clocks settle during a warm-up. Contenders take turns in
rotating order, so drift affects all alike, and medians are compared.
"""

import math
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import chain
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

Contender = Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]
Name = TypeVar("Name")

_SETTLING_SECONDS = 3.0  # boost clocks swing for about this long after an idle spell
_REWARMING_SECONDS = 0.15  # of timed replays, each of which follows an untimed one
_GRAPH_BYTES = 2 << 30  # moved by one graph, which then runs long enough to dwarf the gap between replays
_MAX_CALLS = 512  # in one graph. Tensors smaller than 1/256 of L2 may therefore stay cached


class Clock(Protocol):
    device: torch.device
    device_name: str
    l2_bytes: int

    def capture(self, work: Callable[[], None]) -> Any:
        """Captures the work, for `seconds` to replay."""

    def seconds(self, captured: Any) -> float:
        """The device time of one replay."""


class GraphClock:
    """CUDA graphs and events, on the current device."""

    def __init__(self) -> None:
        self.device = torch.device("cuda", torch.cuda.current_device())
        properties = torch.cuda.get_device_properties(self.device)
        self.device_name: str = properties.name
        self.l2_bytes: int = properties.L2_cache_size
        self._stream = torch.cuda.Stream(self.device)

    def capture(self, work: Callable[[], None]) -> torch.cuda.CUDAGraph:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            work()  # cuBLAS makes a workspace for each new stream, which it must not do during capture
        graph = torch.cuda.CUDAGraph()
        # By default a capture makes allocation an error on every thread, a data loader's included.
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            work()
        return graph

    def seconds(self, captured: torch.cuda.CUDAGraph) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        captured.replay()  # keeps the GPU busy while the host queues the timed replay
        start.record()
        captured.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3


class EventClock(GraphClock):
    """For work that no CUDA graph can hold. It is run as it is, so the host's time counts wherever the GPU waits."""

    def capture(self, work: Callable[[], None]) -> Any:
        work()
        return SimpleNamespace(replay=work)


class Timing(NamedTuple):
    us: float  # the median time of one call
    written: list[Sequence[torch.Tensor]]  # what the last timed replay wrote, for each copy of the inputs


class Timer:
    """Keep one for a whole run: it waits for the clocks to settle only once."""

    def __init__(self, clock: Clock, rounds: int = 9, max_calls: int = _MAX_CALLS) -> None:
        self.clock = clock
        self._rounds, self._max_calls = rounds, max_calls
        self._warm_up_seconds = _SETTLING_SECONDS

    def race(
        self, contenders: Mapping[Name, Contender], inputs: Sequence[torch.Tensor], checked: Collection[Name] = ()
    ) -> dict[Name, Timing]:
        """Times each contender on copies of the same inputs.

        Contenders in `checked` have their results set to NaN after capture, so a launch that missed the graph shows.
        """
        outputs = next(iter(contenders.values()))(inputs)
        footprint = max(1, sum(tensor.nbytes for tensor in (*inputs, *outputs)))
        del outputs
        copies = min(2 * self.clock.l2_bytes // footprint + 2, self._max_calls)
        laps = max(1, min(_GRAPH_BYTES // footprint, self._max_calls) // copies)
        buffers = [[copy_of(tensor) for tensor in inputs] for _ in range(copies)]
        rotations = {name: _Rotation(contender, buffers, laps) for name, contender in contenders.items()}
        captured = [self.clock.capture(rotation) for rotation in rotations.values()]
        for name in checked:
            for result in chain.from_iterable(rotations[name].held):
                result.detach().fill_(math.nan)
        return {
            name: Timing(seconds * 1e6 / (copies * laps), rotation.held)
            for (name, rotation), seconds in zip(rotations.items(), self._medians(captured))
        }

    def _medians(self, captured: Sequence[Any]) -> list[float]:
        while self._warm_up_seconds > 0:
            self._warm_up_seconds -= sum(map(self.clock.seconds, captured))
        self._warm_up_seconds = _REWARMING_SECONDS
        samples: list[list[float]] = [[] for _ in captured]
        for first in range(self._rounds):
            for turn in range(len(captured)):
                index = (first + turn) % len(captured)
                samples[index].append(self.clock.seconds(captured[index]))
        return [*map(statistics.median, samples)]


class _Rotation:
    def __init__(self, contender: Contender, buffers: list[list[torch.Tensor]], laps: int) -> None:
        self._contender, self._buffers, self._laps = contender, buffers, laps
        # Results are held for a lap, or the allocator would give every call the same, cached, memory to write.
        self.held: list[Sequence[torch.Tensor]] = []

    def __call__(self) -> None:
        self.held = [()] * len(self._buffers)
        for _ in range(self._laps):
            for index, inputs in enumerate(self._buffers):
                self.held[index] = self._contender(inputs)


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone(memory_format=torch.preserve_format).requires_grad_(tensor.requires_grad)
