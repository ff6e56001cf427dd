"""From a seed to a program."""

import random
from dataclasses import replace

import torch

from .draft import Draft
from .program import Program
from .routes import ROUTES
from .running import Call, run
from .steps.norms import NORMS
from .steps.pointwise import POINTWISE, activation, residual, scale_and_shift, with_float
from .steps.products import PRODUCTS, conv, conv_of_three_taps
from .steps.shapes import RESIZES, VIEWS, cat, pad, skip_connection, upsample

# Tracing a backward pass, symbolic sizes or a changing float costs several times the rest, so only these shares do.
BACKWARD_SHARE, DYNAMIC_SHARE, FLOAT_SHARE = 0.3, 0.15, 0.1
IMAGE_SHARE = 0.25  # with about 32 channels on 16x16, where the cost model chooses prologues


def generate(seed):
    chance = random.Random(seed)
    while True:
        with torch.random.fork_rng(devices=()), torch.no_grad():
            torch.default_generator.manual_seed(seed)
            program = _write(seed, chance)
        differentiable = _runs(program, [Call(size, gradients=True) for size in (0, 1)])
        program = replace(program, differentiable=differentiable)
        if (differentiable or not program.compiles_backward) and is_valid(program):
            return program


def is_valid(program):
    """Whether eager torch can make the calls. A `view`, for one, may fail once the layout is another."""
    return bool(program.inputs) and _runs(program, {call for route in ROUTES for call in route.calls(program)})


def _runs(program, calls):
    try:
        return all(run(program, sorted(calls), program.module("cpu"), "cpu"))
    except (RuntimeError, ValueError, IndexError):
        return False


def _write(seed, chance):
    d = Draft(_settings(seed, chance), chance, usual_extent=chance.choice((2, 4, 4, 8, 8, 8)))
    is_image, floats = d.sometimes(IMAGE_SHARE), d.sometimes(FLOAT_SHARE)
    a = d.input(_two_sizes(d, _image(d) if is_image else _small(d)), "offset" if d.sometimes(0.03) else "normal")
    ends = []
    for _ in range(d.pick(1, 1, 2, 2, 2, 3)):
        if ends and d.sometimes(0.15):
            a = d.pick(*d.variables)  # a branch
        for choices in _block(d, is_image, floats):
            a = _step(d, a, choices)
        ends.append(a)
    outputs = [a, *(d.pick(*d.variables[1:] or [a], *ends) for _ in range(d.pick(0, 0, 0, 1, 1, 2)))]
    return replace(d.program, outputs=tuple(dict.fromkeys(map(str, outputs)))).pruned()


def _settings(seed, chance):
    dtype, autocast = chance.choice(
        [("float32", None)] * 8
        + [("float16", None), ("bfloat16", None)] * 5
        + [("float32", "float16"), ("float32", "bfloat16")]
    )
    return Program(
        seed,
        dtype,
        autocast,
        channels_last_weights=chance.random() < 0.25,
        dynamic=chance.choice(("marked", "marked", "automatic", "all")) if chance.random() < DYNAMIC_SHARE else None,
        compiles_backward=chance.random() < BACKWARD_SHARE,
    )


def _image(d):
    return (d.pick(1, 1, 2), 32, *d.pick(*[(16, 16)] * 6, (256,), (4, 8, 8)))


def _small(d):
    """Most extents are equal or 1, so that code which confuses two axes still finds that the shapes fit."""
    n, rank = d.usual_extent, d.pick(2, 3, 3, 3, 4, 4, 4, 4, 5)
    rest = [d.pick(n, n, n, n, n, 1, 1, 2, 3, 4 * n if rank == 3 else 5) for _ in range(rank - 2)]
    return (d.pick(1, 1, 2, n), d.pick(n, n, n, n, n, n, 1, 2 * n), *rest)


def _two_sizes(d, shape):
    """The channels stay. Torch specialises on an extent of 1, so in a dynamic program those stay too, if others can."""
    axes = [axis for axis in range(len(shape)) if axis != 1]
    axes = [axis for axis in axes if shape[axis] > 1 or not d.program.dynamic] or axes
    changed = d.chance.sample(axes, min(len(axes), d.pick(1, 1, 2)))
    return shape, [n + d.pick(1, 2, min(n, 8)) * (axis in changed) for axis, n in enumerate(shape)]


def _block(d, is_image, floats):
    """A product with steps before and after it, as one table of weighted choices for each step."""
    product = PRODUCTS | {conv: 40} if is_image else PRODUCTS
    normed, activated = [NORMS, {activation: 1}], [{activation: 3, scale_and_shift: 1}]
    joined = [{cat: 2, skip_connection: 1}]
    if d.sometimes(0.75 if is_image else 0.2):
        feed = d.pick(
            normed, normed, activated, activated, joined, joined + normed, joined + activated, [POINTWISE], []
        )
        before = [*feed, *d.pick([], [], [], [], [{upsample: 1}], [{pad: 1}])] or [{upsample: 1}]
        product = {conv_of_three_taps: 4, conv: 1}
    else:
        before = d.pick([], [], [], [], [VIEWS], [POINTWISE], [{pad: 1}], [{upsample: 1}])
    after = d.pick(
        [d.pick(POINTWISE, POINTWISE, VIEWS, NORMS, RESIZES) for _ in range(d.pick(0, 1, 2, 3, 4))],
        [POINTWISE, *[POINTWISE] * d.pick(0, 1, 2)],
        [VIEWS, POINTWISE, *d.pick([], [VIEWS], [VIEWS, POINTWISE])],
        [*d.pick([], [], [{residual: 1}], [POINTWISE], [{cat: 1}]), NORMS, *d.pick([], [POINTWISE])],
        [VIEWS, *d.pick([], [], [VIEWS], [POINTWISE]), NORMS, *d.pick([], [VIEWS], [{activation: 1}])],
    )
    for steps in (before, after) if floats else ():
        if d.sometimes(0.7):
            steps.insert(d.pick(0, len(steps)), {with_float: 1})
    return [*before, product, *after]


def _step(d, a, choices):
    """Tries steps until one applies."""
    for step in d.chance.choices(list(choices), list(choices.values()), k=8):
        with d.attempt():
            return step(d, a)
    return a
