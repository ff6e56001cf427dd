"""Plans and runs single steps, such as one copy, on tensors that the test owns."""

from functools import partial
from math import gcd
from types import SimpleNamespace

import torch

from cute_kernels.planning.plans import Choice, PlanBuilder
from cute_kernels.planning.region import Region
from cute_kernels.registry import Registry, compiler
from cute_kernels.runtime.active import active_driver
from cute_kernels.runtime.binding import BoundPlan, dtype_name
from tests.harness import guarded


def region_of(buffer, tensor):
    return Region(buffer, dtype_name(tensor.dtype), tuple(tensor.shape), tensor.stride(), 0, gcd(tensor.data_ptr(), 16))


def plan_step(description, step, regions):
    """`step(builder, *regions)` adds the launches."""
    builder = PlanBuilder(description, len(regions))
    step(builder, *regions)
    return builder.finish(Choice("step"))


def binary_of(spec, arch):
    entries = Registry.default().entries
    if entries.fault(spec, arch) is not None:
        entries.save(spec, arch, compiler.compile_binary(spec, arch))
    return entries.load(spec, arch)


def run_step(gpu, step, *tensors, **keywords):
    plan = plan_step(gpu.description, partial(step, **keywords), [region_of(*each) for each in enumerate(tensors)])
    binaries = {spec: binary_of(spec, gpu.description.arch.name) for spec in plan.kernels}
    task = SimpleNamespace(inputs=tensors, outputs=(), channels_last=False)
    BoundPlan(task, plan, binaries, active_driver(), gpu.device)(tensors)
    return plan


def laid_out(tensor, order=None, gap=0, offset=0):
    """A guarded copy whose axes lie in memory in `order`, with `gap` unused elements after each innermost row."""
    strides, step = [0] * tensor.dim(), 1
    for axis in reversed(order or range(tensor.dim())):
        strides[axis] = step
        step, gap = step * max(tensor.shape[axis], 1) + gap, 0
    return guarded(tensor, strides, offset)


def blank(shape, dtype, device, **layout):
    return laid_out(torch.full(shape, torch.nan, dtype=getattr(torch, dtype), device=device), **layout)


def assert_nothing_else_written(result):
    """For a `blank` tensor that was filled with numbers."""
    memory = result.new_empty(0).set_(result.untyped_storage())
    assert int((~memory.isnan()).sum()) == result.numel()


def random_layout(random, rank):
    return {
        "order": random.sample(range(rank), rank),
        "gap": random.choice((0, 0, 3, 8)),
        "offset": random.choice((0, 0, 1)),
    }
