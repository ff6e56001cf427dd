"""Times rivals side by side on a GPU.

Each pitfall has its remedy. Calls replay from a CUDA graph, so the host's time is not counted. They rotate through
buffers that together pass twice the L2 cache, so no input is still there when it is read again. Clocks settle during a
warm-up. Contenders take turns in rotating order, so drift falls on all alike, and medians are compared.
"""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import torch

Contender = Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]
Name = TypeVar("Name")

_SETTLING_SECONDS = 3.0  # boost clocks swing for about this long after an idle spell
_REWARMING_SECONDS = 0.3
_GRAPH_BYTES = 2 << 30  # of traffic in one graph: over half a millisecond, against microseconds between graphs
_MAX_CALLS = 512  # in one graph, so tensors under 1/256 of L2 do not fill it


class Clock(Protocol):
    device: torch.device
    device_name: str
    l2_bytes: int

    def capture(self, work: Callable[[], None]) -> Any:
        """Something that `seconds` can replay."""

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
        with torch.cuda.graph(graph, stream=self._stream):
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


class Timer:
    """Keep one for a whole run: it waits for the clocks to settle only once."""

    def __init__(self, clock: Clock, rounds: int = 9) -> None:
        self.clock = clock
        self._rounds = rounds
        self._warm_up_seconds = _SETTLING_SECONDS

    def compare(self, contenders: Mapping[Name, Contender], inputs: Sequence[torch.Tensor]) -> dict[Name, float]:
        """Each contender's median time for one call, in microseconds. All get copies of the same inputs."""
        outputs = next(iter(contenders.values()))(inputs)
        footprint = max(1, sum(tensor.nbytes for tensor in (*inputs, *outputs)))
        del outputs
        copies = min(2 * self.clock.l2_bytes // footprint + 2, _MAX_CALLS)
        laps = max(1, min(_GRAPH_BYTES // footprint, _MAX_CALLS) // copies)
        buffers = [[_copy(tensor) for tensor in inputs] for _ in range(copies)]
        captured = [self.clock.capture(_rotation(contender, buffers, laps)) for contender in contenders.values()]

        while self._warm_up_seconds > 0:
            self._warm_up_seconds -= sum(map(self.clock.seconds, captured))
        self._warm_up_seconds = _REWARMING_SECONDS
        samples: list[list[float]] = [[] for _ in captured]
        for first in range(self._rounds):
            for turn in range(len(captured)):
                index = (first + turn) % len(captured)
                samples[index].append(self.clock.seconds(captured[index]))
        return {name: statistics.median(times) * 1e6 / (copies * laps) for name, times in zip(contenders, samples)}


def _rotation(contender: Contender, buffers: list[list[torch.Tensor]], laps: int) -> Callable[[], None]:
    def work() -> None:
        # Results are held for a lap, or the allocator would give every call the same, cached, memory to write.
        held: list[Sequence[torch.Tensor]] = [()] * len(buffers)
        for _ in range(laps):
            for index, inputs in enumerate(buffers):
                held[index] = contender(inputs)

    return work


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone(memory_format=torch.preserve_format).requires_grad_(tensor.requires_grad)
