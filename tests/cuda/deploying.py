"""The steps of a deployment: record with no GPU, precompile, and serve on CUDA tensors with compilation off."""

from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

import cute_kernels as ck
from cute_kernels.architectures import Gpu
from cute_kernels.cli import main
from cute_kernels.ops.observers import observing
from cute_kernels.runtime import binding
from cute_kernels.runtime.active import use_driver
from tests.harness import random_normal
from tools.host_overhead import IdleDriver

from .process import on_cuda


class Job(NamedTuple):
    build: Callable  # gives a model and its inputs' shapes. It goes to another process, so it must be picklable
    autocast: bool = False  # float32 parameters under autocast, in place of bfloat16 ones
    training: bool = False

    def prepared(self, device):
        """The same model and inputs at each call, with nothing compiled yet."""
        torch.compiler.reset()
        return self.drawn(device, seed=0)

    def drawn(self, device, seed):
        """The model and its inputs, with the random values of this seed."""
        torch.manual_seed(seed)
        model, shapes = self.build()
        dtype = torch.float32 if self.autocast else torch.bfloat16
        inputs = [random_normal(shape, dtype, device, seed * len(shapes) + at) for at, shape in enumerate(shapes)]
        return model.to(device, dtype).train(self.training), inputs

    def step(self, model, inputs, autocast=False):
        """The results, and in training the parameters' gradients."""
        with torch.set_grad_enabled(self.training), torch.autocast("cuda", torch.bfloat16, autocast):
            results = tree_leaves(model(*inputs))
        if not self.training:
            return {"results": results}
        # The gradients that flow in are fixed, so that an error in a result is not counted twice.
        incoming = [random_normal(each.shape, device=each.device).to(each.dtype) for each in results]
        gradients = torch.autograd.grad(results, list(model.parameters()), incoming, allow_unused=True)
        return {"results": results, "gradients": [each for each in gradients if each is not None]}


def compiled(model, report=None):
    return torch.compile(model, backend="cute_kernels", options={"report": report})


def converted(model, report=None):
    return ck.convert(model, report=report)


def recorded(job, route=compiled, **options):
    model, inputs = job.prepared("meta")
    with ck.record(**options) as workload:
        job.step(route(model), inputs, job.autocast)
    return workload


def precompile(workload, folder, monkeypatch, *options):
    """Into a new registry, which from then on serves with compilation off."""
    workload.save(folder / "model.json")
    monkeypatch.setenv("CUTE_KERNELS_REGISTRY", str(folder / "registry"))
    monkeypatch.setenv("CUTE_KERNELS_JIT", "0")
    with pytest.raises(SystemExit) as ended:
        main(["precompile", str(folder / "model.json"), "--jobs", "1", *options])
    assert ended.value.code == 0


def problems_of(layers):
    return {layer.problem for layer in layers}


@contextmanager
def serving():
    """Gives a report, and the set of the problems that run. No layer that is called may stay on torch."""
    report, problems = ck.Report(), set()
    with observing(problems.add):
        yield report, problems
    called = [each for each in report if "has not made" not in (each.reason or "")]
    assert called and not any(each.reason for each in called), str(report)


@contextmanager
def launching_nothing(arch="sm_90a"):
    """Graphs are compiled and kernels are looked up, but neither ours nor Triton's run, so results have no values."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    def without_launches(task, plan, *rest, bound_plan=binding.BoundPlan):
        return bound_plan(task, replace(plan, launches=(), workspaces=()), *rest)

    driver = IdleDriver()
    driver.describe = lambda device: Gpu.named(arch)
    with (
        use_driver(driver),
        mock.patch.object(binding, "BoundPlan", without_launches),
        mock.patch.object(CachingAutotuner, "run"),
    ):
        yield


@on_cuda
def problems_served(job, route=compiled, arch="sm_90a"):
    model, inputs = job.prepared("cuda")
    with launching_nothing(arch), serving() as (report, problems):
        job.step(route(model, report), inputs, job.autocast)
    return problems
