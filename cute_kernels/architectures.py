"""What each GPU architecture offers. The planner and the kernels read this table and never an architecture's name."""

from dataclasses import dataclass

from .errors import UnsupportedProblem


@dataclass(frozen=True)
class Architecture:
    """Limits hold for every chip of the architecture. Rates are those of `chip`, and feed only estimates.

    docs/planning.md gives the source of each figure.
    """

    name: str
    capability: tuple[int, int]
    shared_bytes: int  # the most that one CTA may use
    max_cluster: int  # CTAs that share a TMA multicast
    wgmma: bool
    chip: str
    sm_count: int
    clock_hz: float
    warp_macs_per_cycle: int  # per SM, 16-bit, through mma.sync
    peak_macs_per_cycle: int  # per SM, 16-bit, through the fastest instruction that we generate
    memory_bytes_per_second: float
    l2_bytes: int


ARCHITECTURES = {
    arch.name: arch
    for arch in (
        Architecture("sm_90a", (9, 0), 232448, 2, True, "H100 SXM", 132, 1.83e9, 1280, 2048, 3.35e12, 50 << 20),
        Architecture("sm_100a", (10, 0), 232448, 2, False, "B200", 148, 1.85e9, 1024, 1024, 8.0e12, 126 << 20),
        Architecture("sm_120a", (12, 0), 101376, 1, False, "RTX 5090", 170, 2.407e9, 256, 256, 1.792e12, 96 << 20),
    )
}
DEFAULT_ARCHITECTURE = "sm_90a"


@dataclass(frozen=True)
class Gpu:
    """All that a plan depends on of the device that runs it."""

    arch: Architecture
    sm_count: int

    @classmethod
    def named(cls, arch: str, sm_count: int | None = None) -> "Gpu":
        """A GPU of this architecture; by default its reference chip."""
        found = ARCHITECTURES.get(arch.lower()) or ARCHITECTURES.get(f"{arch.lower()}a")
        if found is None:
            raise ValueError(f"unknown architecture {arch!r}; choose from {', '.join(ARCHITECTURES)}")
        return cls(found, sm_count or found.sm_count)

    @classmethod
    def with_capability(cls, capability: tuple[int, int], sm_count: int) -> "Gpu":
        for arch in ARCHITECTURES.values():
            if arch.capability == capability:
                return cls(arch, sm_count)
        supported = ", ".join("{}.{} ({})".format(*arch.capability, arch.chip) for arch in ARCHITECTURES.values())
        raise UnsupportedProblem(
            f"this GPU has compute capability {capability[0]}.{capability[1]}; the kernels need one of {supported}"
        )
