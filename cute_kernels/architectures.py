"""What each GPU architecture offers. The planner and the kernels read this table and never an architecture's name."""

from dataclasses import dataclass
from functools import cached_property

from .chips import Chip, Rates, nearest_chip
from .errors import UnsupportedProblem
from .targets import TARGETS


@dataclass(frozen=True)
class Architecture:
    """The limits hold for every chip of the architecture. The SM count and L2 size are its reference chip's."""

    name: str  # of its folder in a registry
    capability: tuple[int, int]
    shared_bytes: int  # the most that one CTA may use
    max_cluster: int  # CTAs that share a TMA multicast
    wgmma: bool
    tcgen05: bool
    sm_count: int
    l2_bytes: int
    siblings: tuple[tuple[tuple[int, int], int], ...] = ()  # the family's other capabilities, each with its SM count

    @property
    def target(self) -> str:
        return TARGETS[self.name]

    @property
    def sm_counts(self) -> dict[tuple[int, int], int]:
        """The SM count of a chip of each compute capability that runs this architecture's cubins."""
        return {self.capability: self.sm_count, **dict(self.siblings)}


_HOPPER = Architecture(
    name="sm_90a",
    capability=(9, 0),
    shared_bytes=232448,
    max_cluster=2,
    wgmma=True,
    tcgen05=False,
    sm_count=132,
    l2_bytes=50 << 20,
)
_DATACENTRE_BLACKWELL = Architecture(
    name="sm_100a",
    capability=(10, 0),
    shared_bytes=232448,
    max_cluster=2,
    wgmma=False,
    tcgen05=True,
    sm_count=148,
    l2_bytes=126 << 20,
    siblings=(((10, 3), 148),),  # B300
)
_DESKTOP_BLACKWELL = Architecture(
    name="sm_120a",
    capability=(12, 0),
    shared_bytes=101376,
    max_cluster=1,
    wgmma=False,
    tcgen05=False,
    sm_count=170,
    l2_bytes=96 << 20,
    siblings=(((12, 1), 48),),  # DGX Spark
)
ARCHITECTURES = {arch.name: arch for arch in (_HOPPER, _DATACENTRE_BLACKWELL, _DESKTOP_BLACKWELL)}
# Maps each name that `--arch` takes (its last letter is optional) to an architecture and an SM count.
NAMES = {
    "sm_{}{}a".format(*capability): (arch, sm_count)
    for arch in ARCHITECTURES.values()
    for capability, sm_count in arch.sm_counts.items()
}
NAMES |= {arch.target: (arch, arch.sm_count) for arch in ARCHITECTURES.values()}
DEFAULT_ARCHITECTURE = "sm_90a"


@dataclass(frozen=True)
class Gpu:
    """The properties of a device that a plan may depend on."""

    arch: Architecture
    sm_count: int
    trial_rates: Rates | None = None  # in place of the chip's own, while those are being fitted

    @cached_property
    def chip(self) -> Chip:
        return nearest_chip(self.arch.name, self.sm_count)

    @cached_property
    def rates(self) -> Rates:
        return self.trial_rates or self.chip.rates

    def peak_macs_per_second(self, element_bytes: int) -> float:
        return self.chip.peak_macs_per_cycle * self.sm_count * self.chip.clock_hz * 2 / element_bytes

    @classmethod
    def named(cls, arch: str, sm_count: int | None = None) -> "Gpu":
        """A GPU of this architecture; by default its reference chip."""
        name = str(arch).strip().lower()
        found = NAMES.get(name) or NAMES.get(f"{name}a")
        if found is None:
            raise ValueError(f"unknown architecture {arch!r}; choose from {', '.join(NAMES)}")
        return cls(found[0], sm_count or found[1])

    @classmethod
    def with_capability(cls, capability: tuple[int, int], sm_count: int) -> "Gpu":
        for arch in ARCHITECTURES.values():
            if capability in arch.sm_counts:
                return cls(arch, sm_count)
        supported = ", ".join("{}.{}".format(*each) for arch in ARCHITECTURES.values() for each in arch.sm_counts)
        raise UnsupportedProblem(
            f"this GPU has compute capability {capability[0]}.{capability[1]}; the kernels need one of {supported}"
        )
