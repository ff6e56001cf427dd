"""The implicit GEMM with a halo as its operand A.

warp 0        halo -> its ring --(warpgroup 3: prologue)--+--> warpgroups 1, 2: mainloop -> epilogue -> store
warp 3        weights -> their ring, or once for good ----+                                    ^
warps 1, 2    residual chunks -> a ring for each consumer -------------------------------------+
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32, const_expr
from cutlass.cute.nvgpu import cpasync

from ....layouts.arithmetic import Wide
from ....layouts.halo import HaloView
from ....specs.gemm_arguments import BundleFilters, Factor, GemmArguments, HaloArguments
from ....specs.halo import HaloSpec
from ...types import example_pointer, keep_parameters
from .. import kernel as gemm
from .. import tma
from ..loaders import TiledLoader
from ..roles import Consumer
from ..shared import operand_type
from .bundles import BundleMainloop
from .mainloop import HaloWarpMma, HaloWgmma
from .producer import HaloProducer
from .prologue import Prologue
from .scheduler import HaloScheduler
from .shared import HaloShared


@cute.kernel
def kernel(spec: cutlass.Constexpr, arguments: Any) -> None:
    keep_parameters(arguments)
    warp = cute.arch.warp_idx()
    gemm.set_up(HaloShared.of(spec), arguments, warp)
    cute.arch.griddepcontrol_wait()
    if (warp >= 4) & (warp < 12):
        cute.arch.setmaxregister_increase(spec.register_split[1])
        _consumer(spec, arguments, warp).consume((warp >> 2) - 1)
    else:
        cute.arch.setmaxregister_decrease(spec.register_split[0])
        _produce(spec, arguments, warp)


@cute.jit
def _produce(spec: cutlass.Constexpr, arguments: GemmArguments, warp: Int32) -> None:
    producer = HaloProducer(spec, arguments, HaloShared.of(spec), warp)
    producer.play()
    if const_expr(spec.bundle is None):
        cutlass.if_generate(warp == 3, producer.load_weights)
    if const_expr(spec.prologue is not None):
        cutlass.if_generate(warp >= 12, Prologue(spec, arguments, producer.shared).apply)


@dataclass(frozen=True)
class _HaloConsumer(Consumer):
    spec: HaloSpec

    @property
    def scheduler(self) -> HaloScheduler:
        return HaloScheduler(self.spec, self.arguments)


def _consumer(spec: HaloSpec, arguments: GemmArguments, warp: Int32) -> Consumer:
    mainloop = BundleMainloop if spec.bundle else HaloWgmma if spec.mainloop == "wgmma" else HaloWarpMma
    return _HaloConsumer(spec, partial(mainloop.start, arguments), arguments, HaloShared.of(spec), warp)


def example_arguments(spec: HaloSpec) -> GemmArguments:
    ones = (1,) * spec.axes
    halo = HaloArguments(
        view=HaloView.of(spec.halo, ones, ones),
        run=1 if spec.slides else None,
        filters=BundleFilters(1, (Wide(),) * 6) if spec.bundle else None,
        appended=None,
        cat_at=1 if spec.joins else None,
        factors=(Factor(example_pointer("float32", 16), Wide()),) * spec.prologue_operands,
        bounds=(1, *ones) if spec.prologue is not None else (),
    )
    return gemm.example_arguments(spec)._replace(b=example_pointer(spec.dtype, 2) if spec.bundle else None, halo=halo)


def with_atoms(spec: HaloSpec, arguments: GemmArguments) -> GemmArguments:
    def halo_atom() -> cute.CopyAtom:
        # One instruction loads a box of any extents, so a small one stands for the halo's.
        box = spec.halo_box._replace(rows=8)
        return tma.tiled_atom(cpasync.CopyBulkTensorTileG2SOp(), operand_type(spec), spec.axes + 2, box)

    assert arguments.halo is not None
    return gemm.with_chunk_atoms(spec, arguments, spec.axes + 2)._replace(
        a=halo_atom(),
        b=arguments.b if spec.bundle else TiledLoader.atom(spec, spec.b, spec.b_stage.box),
        halo=arguments.halo._replace(appended=halo_atom() if spec.joins else None),
    )
