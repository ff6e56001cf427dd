"""The weight gradient of a depthwise convolution, as float32 partials.

A thread keeps the sums of one chunk of a filter row in registers, and adds a fixed share of the tiles to them.
"""

from collections.abc import Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32

from ...layouts.arithmetic import Index
from ...specs.depthwise import DepthwiseFiltersArguments, DepthwiseFiltersSpec, Stencil
from ...specs.simt import RUN
from .. import access
from .lines import EXAMPLE_RULER, EXAMPLE_WALK, Tile, example_line, moved, multiply_add


def example_arguments(spec: DepthwiseFiltersSpec) -> DepthwiseFiltersArguments:
    lines = map(example_line, (spec.dtype, spec.dtype, "float32"))
    threads, tiles = access.example_view(spec.walks + 3, 3), access.example_view(spec.walks + 3, 2)
    geometry = EXAMPLE_RULER, EXAMPLE_RULER, (EXAMPLE_WALK,) * spec.walks
    return DepthwiseFiltersArguments._make((*lines, threads, 0, tiles, 0, 0, *geometry))


@cute.kernel
def kernel(spec: cutlass.Constexpr, arguments: DepthwiseFiltersArguments) -> None:
    access.start(arguments)
    index = access.thread_index(spec.threads)
    if index < arguments.count:
        _compute_partial(spec.stencil, arguments, index)


def _compute_partial(stencil: Stencil, arguments: DepthwiseFiltersArguments, index: Index) -> None:
    coordinate = arguments.threads.coordinate(index)
    _, *taps, chunk, part = coordinate
    image, features, partials = map(moved, arguments[:3], access.offsets(arguments.threads, coordinate))
    pixels = arguments.pixels._replace(origin=arguments.pixels.origin + chunk * stencil.taps * arguments.pixels.step)
    own = arguments._replace(image=image, features=features, pixels=pixels)
    for tap, total in enumerate(_sum_tiles(stencil, own, taps, part)):
        access.store_vectors(partials.pointer + tap * partials.pitch, access.from_floats(total, Float32), True)


@cute.jit
def _sum_tiles(stencil: cutlass.Constexpr, own: DepthwiseFiltersArguments, taps: list, index: Index) -> Any:
    totals = [access.zeros(RUN) for _ in range(stencil.taps)]
    while index < own.tile_count:
        pixels, gradients, inside = _find_tile(own, taps, index)
        if inside:
            totals = _add_tile(stencil, pixels, gradients, totals)
        index += own.parts
    return totals


def _find_tile(own: DepthwiseFiltersArguments, taps: Sequence[Index], index: Index) -> tuple[Tile, Tile, Any]:
    """A tile of the features' gradient, the pixels under it, and whether their row is inside the image."""
    coordinate = own.tiles.coordinate(index)
    *outputs, phase, tile, _ = coordinate
    image, features = access.offsets(own.tiles, coordinate)
    inside = cutlass.Boolean(True)
    for walk, output, tap in zip(own.walks, outputs, taps):
        position = walk.reach(output, tap)
        inside &= access.within(position, walk.extent)
        image += position * walk.pitch
    pixels = Tile(moved(own.image, image), own.pixels, own.pixels.position(phase, tile))
    return pixels, Tile(moved(own.features, features), own.outputs, own.outputs.position(phase, tile)), inside


def _add_tile(stencil: Stencil, pixels: Tile, gradients: Tile, totals: list) -> list:
    readers, totals = stencil.readers(stencil.taps), list(totals)
    packed, loaded = gradients.load(range(stencil.tile)), pixels.load(readers)
    factors = {output: (gradients.floats(words), gradients.has(output)) for output, words in packed.items()}
    for pixel, pairs in readers.items():
        values = pixels.floats(loaded[pixel])
        for output, tap in pairs:
            gradient, exists = factors[output]
            totals[tap] = multiply_add(values, gradient, totals[tap], exists)
    return totals
