"""Several copies in one launch. The linear ones start first, since gathering a weight is slow for its size."""

from functools import partial

import cutlass
import cutlass.cute as cute

from ...specs.simt import CopiesArguments, CopiesSpec
from .. import access
from . import copy, transpose


def example_arguments(spec: CopiesSpec) -> CopiesArguments:
    linear, transposing = copy.example_arguments(spec.linear), transpose.example_arguments(spec.transposing)
    return CopiesArguments((linear,) * spec.each_kind, (transposing,) * spec.each_kind, (0,) * 2 * spec.each_kind)


@cute.kernel
def kernel(spec: cutlass.Constexpr, arguments: CopiesArguments) -> None:
    access.start(arguments)
    _run_own_copy(spec, arguments)


def _run_own_copy(spec: CopiesSpec, arguments: CopiesArguments) -> None:
    copies = [partial(copy.copy_vectors, spec.linear, each) for each in arguments.linear]
    copies += [partial(transpose.transpose_tile, spec.transposing, each) for each in arguments.transposing]
    cta = cute.arch.block_idx()[0]
    for run, first, end in zip(copies, (0, *arguments.ends), arguments.ends):
        cutlass.if_generate((cta >= first) & (cta < end), partial(run, cta - first))
