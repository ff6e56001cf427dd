"""Whole models, through the compile backend and through `convert`, beside eager torch and Inductor."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import cute_kernels as ck
from cute_kernels.architectures import Gpu
from cute_kernels.models.compile.backend import compile_graph
from cute_kernels.problems.tasks import Forward
from cute_kernels.registry import Registry, Request
from cute_kernels.registry.build import Kernel, kernels_for
from cute_kernels.tuning.timer import Contender

from .bench import Bench, checked_error
from .networks import network

MODELS = ("resnet50", "hifigan")
# The timer sizes its graphs by the bytes that go in and come out. A model's activations are far more, so a result
# with no memory behind it stands for them; otherwise one graph would hold hundreds of passes.
_ACTIVATION_BYTES = 1 << 31
_ERROR_OVER_TORCHS = 2  # rounding errors grow with depth, so the yardstick is eager torch's own


@dataclass(frozen=True)
class ModelJob:
    workload: str
    small: bool
    section = "models"
    patience = 400  # seconds

    @property
    def fields(self) -> dict[str, Any]:
        return {"key": f"{self.workload}/model", "workload": self.workload, "variant": "model"}

    def kernels(self, registry: Registry, gpu: Gpu) -> list[Kernel]:
        model, x = network(self.workload, self.small, torch.device("meta"))
        torch.compiler.reset()
        ours = _our_routes(model, ck.Report(), ck.Report())
        with ck.record() as workload, torch.no_grad():
            for run in ours.values():
                run(x)
        requests = (Request(Forward(layer.problem), gpu.arch.name, gpu.sm_count) for layer in workload.layers)
        return [kernel for request in requests for kernel in kernels_for(registry, request)]

    def measure(self, bench: Bench) -> dict[str, Any]:
        model, x = network(self.workload, self.small, bench.device)
        expected = [copy.deepcopy(model).float()(x[:2].float())]
        torch.compiler.reset()
        reports = {"ours": ck.Report(), "converted": ck.Report()}
        routes = _our_routes(model, *reports.values())
        routes |= {"torch": model, "compiled": torch.compile(model, fullgraph=True, dynamic=False)}

        limit = _ERROR_OVER_TORCHS * checked_error("eager bfloat16", [model(x)[:2]], expected, 0.1)
        errors = {name: checked_error(name, [run(x)[:2]], expected, limit) for name, run in routes.items()}
        left = {name: [f"{one.layer}: {one.reason}" for one in fates if one.reason] for name, fates in reports.items()}
        times = bench.race({name: _contender(run) for name, run in routes.items()}, [x])
        return times | {"input": list(x.shape), "errors": errors, "left_on_torch": left}


def _our_routes(model: nn.Module, compiled: ck.Report, converted: ck.Report) -> dict[str, Callable[[Tensor], Tensor]]:
    # The backend is given as a function, since a checkout that is not installed has no entry point.
    options: dict[str, Any] = {"report": compiled}
    return {
        "ours": torch.compile(model, backend=compile_graph, fullgraph=True, dynamic=False, options=options),
        "converted": ck.convert(copy.deepcopy(model), report=converted),
    }


def _contender(run: Callable[[Tensor], Tensor]) -> Contender:
    activations = torch.empty(_ACTIVATION_BYTES, dtype=torch.uint8, device="meta")

    def contender(inputs: Sequence[Tensor]) -> list[Tensor]:
        return [run(inputs[0]), activations]

    return contender
