"""What a launch asks of the hardware. Each feature has a smoke test of its name.

Once that test has failed, a launch that uses the feature is refused. It would tell nothing new, and might hang.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cute_kernels.layouts.tensor_map import Im2colMap, TensorMap, corner_range
from cute_kernels.runtime.active import active_driver, use_driver
from cute_kernels.runtime.driver import Driver, Geometry

from .ledger import REFUSAL, VARIABLE, broken_features

_IN_PTX = {
    "launch": r"\.entry",
    "wgmma": r"wgmma\.mma_async",
    "warp_mma": r"\bmma\.sync",
    "tcgen05": r"tcgen05\.mma",
    "tma_store": r"cp\.async\.bulk\.tensor\.\dd\.global",
    "transposed_operands": r"wgmma\.mma_async\S*f16[^;]*,\s*1,\s*1,\s*(1|1,\s*[01]|0,\s*1);",  # after the two signs
    "tf32": r"mma\S*\.tf32",
    "im2col": r"\.im2col",
    "halo": r"\.entry ck_halo",
    "multicast": r"\.multicast",
    "im2col_multicast": r"\.im2col\S*\.multicast",
}
# Of an im2col map's axis: its extent, traversal stride and corners, and the corners that are legal.
_ON_AN_AXIS: dict[str, Callable[[int, int, int, int, range], bool]] = {
    "traversal_stride": lambda extent, stride, lower, upper, legal: stride > 1,
    "long_traversal_stride": lambda extent, stride, lower, upper, legal: stride > 3,
    "positive_lower_corner": lambda extent, stride, lower, upper, legal: lower > 0,
    "corner_at_its_limit": lambda extent, stride, lower, upper, legal: bool({lower, upper} & {legal[0], legal[-1]}),
    "slack_upper_corner": lambda extent, stride, lower, upper, legal: (extent - 1 + upper - lower) % stride > 0,
}
FEATURES = (*_IN_PTX, "cluster", *_ON_AN_AXIS)


class Blocked(Exception):
    """A launch needs a feature whose smoke test failed. The test or measurement that asked for it is not at fault."""


class Gate:
    """Wraps a driver. Notes the features that pass through it, and refuses the broken ones."""

    def __init__(self, driver: Driver, broken: Collection[str]) -> None:
        self.used: set[str] = set()
        self._driver, self._broken = driver, broken

    def __getattr__(self, name: str) -> Any:
        return getattr(self._driver, name)

    def load(self, symbol: str, cubin: bytes, ptx: str, shared_bytes: int) -> object:
        self._admit(name for name, pattern in _IN_PTX.items() if re.search(pattern, ptx))
        return self._driver.load(symbol, cubin, ptx, shared_bytes)

    def encode(self, slot: int, description: TensorMap, address: int) -> None:
        if isinstance(description, Im2colMap):
            axes = zip(description.extents[1:], description.element_strides[1:], description.lower, description.upper)
            legal = corner_range(len(description.lower))
            self._admit(name for axis in axes for name, holds in _ON_AN_AXIS.items() if holds(*axis, legal))
        self._driver.encode(slot, description, address)

    def launch(self, kernel: object, geometry: Geometry, parameters: int, stream: int, tensors: Sequence[Any]) -> None:
        self._admit(["cluster"] * (geometry.cluster > 1))
        self._driver.launch(kernel, geometry, parameters, stream, tensors)

    def _admit(self, features: Iterable[str]) -> None:
        for feature in features:
            if feature in self._broken:
                raise Blocked(f"{REFUSAL}: {feature}")
            self.used.add(feature)


@contextmanager
def gated(probed: str = "") -> Iterator[Gate]:
    """Refuses nothing outside a hardware check. The probed feature is let through, to learn which of its forms work."""
    path = os.environ.get(VARIABLE)
    gate = Gate(active_driver(), broken_features(Path(path)) - {probed} if path else ())
    with use_driver(gate):
        yield gate
