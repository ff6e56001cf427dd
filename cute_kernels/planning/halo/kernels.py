"""The halo kernels that a layer can run on. None of this depends on the batch or the image's size, so it is cached."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product
from math import gcd, prod
from typing import NamedTuple

from ...architectures import Architecture
from ...epilogue import ACCUMULATOR, Expr
from ...layouts.arithmetic import ceil_div, round_up
from ...layouts.halo import STRIP
from ...specs.gemm import GemmInput, GemmSpec
from ...specs.halo import Bundle, GemmHalo
from ...specs.mainloops import MMA_DOUBLE, MMA_SINGLE, WGMMA
from ..contraction import Contraction, Feed, Pass
from ..gemm.configurations import MAX_STAGES, MIN_STAGES, SET_ASIDE, Configuration, unbuffered, with_epilogue_buffers
from ..gemm.lowering import Demands, Lowering

WIDTHS = (8, 16, 32, 48, 64, 96, 128, 160, 192, 256)
K_STEPS = (64, 32)
MAX_SLIDING_WIDTH = 48  # any wider, three planes would leave a warp too few slabs to share its lines
MAX_RESIDENT_VARIANTS = 32  # phases times columns; the grid is a multiple of this, so more would idle SMs
MAX_HALO_STAGES = 6  # each stage feeds many taps, so a few are enough to load far ahead
MAX_RESIDENT_STAGES = 48  # their barriers fit in SET_ASIDE
MAX_PROLOGUE_OPERANDS = 3  # each takes 8 registers of the warps that apply it
MAX_PROLOGUE_WIDTH = 192  # ptxas fits each wgmma into the 128 registers that such a CTA's threads start with
_SHAPES = (*((128 * slabs, False) for slabs in (2, 3, 4, 1)), (256, True), (128, True))  # M, and whether ping-pong


class Convolution(NamedTuple):
    """The properties of a convolution that halo kernels depend on: no batch, extents or padding."""

    demands: Demands
    taps: tuple[int, ...]
    dilations: tuple[int, ...]
    backward: bool
    phases: int
    groups: int
    channels: int  # that one group reads
    features: int  # that it writes, gates included
    prologue: Expr | None = None
    prologue_operands: int = 0
    cat_at: int = 0
    upsampling: tuple[int, ...] = ()  # the scales of the part that is upsampled

    @classmethod
    def of(cls, lowering: Lowering) -> "Convolution":
        contraction, walks = lowering.contraction, lowering.walks
        plain = cls(
            lowering.demands,
            tuple(walk.taps for walk in walks),
            tuple(abs(walk.offset_step) if walk.taps > 1 else 1 for walk in walks),
            lowering.computes is Pass.DGRAD,
            lowering.phases,
            contraction.groups,
            lowering.viewed_channels,
            lowering.result_channels,
        )
        return plain._fed(contraction.feed) if contraction.feed else plain

    def _fed(self, feed: Feed) -> "Convolution":
        fed = self._replace(prologue=feed.prologue, prologue_operands=len(feed.operands), cat_at=feed.firsts[-1])
        if feed.upsampled is None:
            return fed
        return fed._replace(prologue=feed.prologue or ACCUMULATOR, upsampling=feed.scales[feed.upsampled][::-1])

    def columns(self, tile_n: int) -> int:
        return ceil_div(self.groups * self.features, tile_n)

    def steps(self, tile_k: int) -> int:
        """Stages of the halo under one tile."""
        return prod(self.taps[2:]) * ceil_div(self.channels, tile_k)


def takes(contraction: Contraction) -> bool:
    """Whether a halo can run it: neighbouring outputs (of one phase) must read the same taps one pixel apart."""
    if contraction.computes is Pass.WGRAD or contraction.dtype == "float32" or not contraction.axes:
        return False
    if contraction.feed is None and contraction.taps == 1:
        return False
    if contraction.feed and contraction.source.shape[-1] % 8:  # the prologue works on whole vectors
        return False
    if Lowering(contraction, "im2col").least_splits(K_STEPS[0]) > 1:  # a halo kernel's sum is never split
        return False
    strided = [axis for axis in contraction.axes if axis.stride > 1]
    if strided and (contraction.computes is Pass.FPROP or contraction.groups > 1):
        return False
    return all(axis.taps % axis.stride == 0 and gcd(axis.stride, axis.dilation) == 1 for axis in strided)


@lru_cache(maxsize=4096)
def kernels_of(conv: Convolution, arch: Architecture, plausible: bool) -> tuple[GemmSpec, ...]:
    """The halo kernels for a convolution. A narrower tile must keep its weights resident, unless no wider one fits."""
    mainloops = [MMA_SINGLE] if conv.groups > 1 else [each for each in (WGMMA, MMA_DOUBLE) if each.runs_on(arch)]
    kernels = []
    for loop in mainloops[:1] if plausible else mainloops:
        found: list[GemmSpec] = []
        for tile_n in _widths(conv):
            found += list(_of_one_width(conv, arch, loop.name, tile_n, (True,) if found else (True, False)))
        if conv.prologue is not None and conv.groups == 1 and 128 < conv.features <= MAX_PROLOGUE_WIDTH:
            # Also offer a tile with all the features, since every column of tiles would repeat the prologue.
            found += [
                each for each in _of_one_width(conv, arch, loop.name, _whole(conv), (True, False)) if each not in found
            ]
        kernels += found
    return tuple(kernels)


def _of_one_width(
    conv: Convolution, arch: Architecture, mainloop: str, tile_n: int, residencies: tuple[bool, ...]
) -> Iterator[GemmSpec]:
    """Yields a kernel for each tile and schedule: resident if possible, then with the longest step that wastes least.

    One with a ring of weights is yielded a second time, with multicast.
    """
    steps = sorted(K_STEPS, key=lambda step: round_up(conv.channels, step))
    for slides, (tile_m, pingpong) in product((False, True), _SHAPES):
        configs = (
            Configuration(tile_m, tile_n, k, pingpong, mainloop, resident=kept, slides=slides)
            for kept, k in product(residencies, steps)
        )
        if spec := next(filter(None, (kernel_for(conv, arch, config) for config in configs)), None):
            yield from filter(None, (spec, kernel_for(conv, arch, Configuration.of(spec)._replace(multicast="b"))))


def _whole(conv: Convolution) -> int:
    """The narrowest tile that has all the features, or the widest."""
    return next((width for width in WIDTHS if width >= conv.features), WIDTHS[-1])


def _widths(conv: Convolution) -> list[int]:
    """Widest first."""
    if conv.groups > 1:
        size = max(conv.channels, conv.features)
        counts = [n for n in range(1, 17) if n * conv.channels % 8 == n * conv.features % 8 == 0]
        bundles = {max((n for n in counts if n * size <= step), default=0) for step in K_STEPS}
        return sorted((count * conv.features for count in bundles if count), reverse=True)
    whole = _whole(conv)
    if whole > 128:
        whole = min(
            filter(conv.demands.holds_norm, (128, 96)), key=lambda width: round_up(conv.features, width), default=whole
        )
    return [whole, whole // 2] if whole in (96, 128) else [whole]


@lru_cache(maxsize=1 << 15)
def kernel_for(conv: Convolution, arch: Architecture, config: Configuration) -> GemmSpec | None:
    """None if there is no such kernel, or it does not suit the architecture."""
    demands, bundle = conv.demands, None
    variants = conv.phases * conv.columns(config.tile_n)
    if config.slides and (variants > 1 or config.tile_n > MAX_SLIDING_WIDTH or prod(conv.taps[2:]) == 1):
        return None
    if not demands.holds_norm(config.tile_n) or conv.cat_at % config.tile_k:
        return None
    if conv.groups > 1:
        bundle = Bundle(config.tile_n // conv.features, conv.channels, conv.features)
        if config.slides or conv.cat_at or config.mainloop != MMA_SINGLE.name or not _is_legal(bundle, config):
            return None
    elif config.mainloop not in (WGMMA.name, MMA_DOUBLE.name) or (config.resident and variants > MAX_RESIDENT_VARIANTS):
        return None
    steps = conv.steps(config.tile_k) // (conv.taps[2] if config.slides else 1)
    halo = GemmHalo(
        strips=config.tile_m // STRIP,
        taps=conv.taps,
        dilations=conv.dilations,
        backward=conv.backward,
        weight_stages=steps * conv.taps[0] if config.resident else MIN_STAGES,
        resident=config.resident,
        slides=config.slides,
        bundle=bundle,
        prologue=conv.prologue,
        prologue_operands=conv.prologue_operands,
        joins=conv.cat_at > 0 and not conv.upsampling,
        upsampling=conv.upsampling,
    )
    b = GemmInput("tiled", gcd(config.tile_n, 64) if conv.backward and not bundle else 0, config.multicast == "b")
    try:
        spec = unbuffered(demands, config, GemmInput("halo"), b, halo)
        spec = _filled(with_epilogue_buffers(spec, arch), halo, arch)
    except ValueError:
        return None
    return spec if suits(spec, arch) else None


def _filled(spec: GemmSpec, halo: GemmHalo, arch: Architecture) -> GemmSpec:
    """Shrinks the epilogue's buffers until the halo has a stage to spare, and gives the rest to the rings."""
    # One stage is read while one loads. A prologue needs a third, and so does the other consumer under ping-pong.
    fewest = 2 + (halo.prologue is not None or spec.pingpong)
    for most in (spec.store_stages + spec.residual_stages, 4, 3, 2):
        stores, residuals = min(spec.store_stages, most), min(spec.residual_stages, most)
        spec = replace(spec, stages=fewest, store_stages=stores, residual_stages=residuals)
        spare = arch.shared_bytes - spec.shared.barriers - SET_ASIDE
        if spare >= spec.a_stage.nbytes:
            break
    more = max(0, min(spare // spec.a_stage.nbytes, (MAX_HALO_STAGES if halo.resident else 3) - fewest))
    if not halo.resident:
        room = max(0, spare - more * spec.a_stage.nbytes) // halo.weight_stage_bytes(spec.b_stage.nbytes)
        halo = replace(halo, weight_stages=min(halo.weight_stages + room, MAX_STAGES))
    return replace(spec, stages=fewest + more, halo=halo)


def suits(spec: GemmSpec, arch: Architecture) -> bool:
    """Whether a halo kernel runs there, and should do so without spilling."""
    return (
        spec.halo is not None
        and spec.loop.runs_on(arch)
        and spec.shared_bytes <= arch.shared_bytes
        and spec.cluster <= arch.max_cluster
        and spec.halo.weight_stages <= MAX_RESIDENT_STAGES
        and spec.halo.prologue_operands <= MAX_PROLOGUE_OPERANDS
        and (spec.halo.prologue is None or spec.mma_columns <= MAX_PROLOGUE_WIDTH)
        and spec.working_registers <= spec.loop.register_budget(spec)
    )


def _is_legal(bundle: Bundle, config: Configuration) -> bool:
    """Whether the bundle fits. A lane's mask covers four channels, and TMA starts a box on a multiple of eight."""
    channels = bundle.groups * bundle.channels
    return (
        bundle.channels % 4 == bundle.features % 4 == channels % 8 == 0
        and 0 < channels <= config.tile_k
        and bundle.groups * bundle.features == config.tile_n
    )
