"""Whole models, by the method of `ck.compare`, and through `convert` too."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import cute_kernels as ck
from cute_kernels.architectures import Gpu
from cute_kernels.evaluation.comparison import ERROR_OVER_TORCHS, compared
from cute_kernels.evaluation.step import Step
from cute_kernels.models.compile.backend import compile_graph
from cute_kernels.models.recording import recording_for
from cute_kernels.problems.gradients import training_tasks
from cute_kernels.problems.tasks import Forward, Task
from cute_kernels.registry import Registry, Request
from cute_kernels.registry.build import Kernel, kernels_for

from .bench import Bench, WrongResult, rounded
from .networks import network

MODEL_VARIANTS = ("model", "training")
# The seconds that each is assumed to take, nearly all in Inductor's two compilations and cuDNN's trials.
MODELS = {
    ("resnet50", "model"): 70,
    ("hifigan", "model"): 60,
    ("sd_vae", "model"): 100,
    ("nnunet", "model"): 95,
    ("resnet50", "training"): 160,
}
_STORED_NAMES = {"cute_kernels": "ours", "converted": "converted", "eager": "torch", "Inductor": "compiled"}
_LARGEST_ERROR = 0.9  # below 1, so that zeros fail; but high, since a ReLU that rounding flips moves gradients far


@dataclass(frozen=True)
class ModelJob:
    workload: str
    variant: str
    small: bool
    section = "models"
    patience = 400  # seconds

    @property
    def fields(self) -> dict[str, Any]:
        return {"key": f"{self.workload}/{self.variant}", "workload": self.workload, "variant": self.variant}

    def seconds(self, gpu: Gpu) -> float:
        return MODELS[self.workload, self.variant]

    @torch.enable_grad()
    def kernels(self, registry: Registry, gpu: Gpu) -> list[Kernel]:
        model, x = self._network(torch.device("meta"))
        step, converted = Step(model, [x], {}), _converted(model, x, ck.Report())
        torch.compiler.reset()
        with recording_for(gpu) as by_backend:
            step.runner(compile_graph)([x])
        with recording_for(gpu) as by_convert:
            converted.runner()([x])
        tasks: list[Task] = [Forward(layer.problem) for layer in (*by_backend.layers, *by_convert.layers)]
        if step.training:  # the backend's plain gradients are among these
            tasks += [task for layer in by_convert.layers for task in training_tasks(layer.problem)]
        requests = (Request(task, gpu.arch.name, gpu.sm_count) for task in dict.fromkeys(tasks))
        return [kernel for request in requests for kernel in kernels_for(registry, request)]

    @torch.enable_grad()
    def measure(self, bench: Bench) -> dict[str, Any]:
        (model, x), report = self._network(bench.device), ck.Report()
        others = {"converted": _converted(model, x, report).runner()}
        result = compared(Step(model, [x], {}), bench.device, bench.model_timer, others)
        found = {_STORED_NAMES[name]: each for name, each in result.measurements.items()}
        limit = min(ERROR_OVER_TORCHS * found["torch"].error, _LARGEST_ERROR)
        for name, each in found.items():
            if each.error > limit:
                raise WrongResult(f"{name} differs from float32 by {each.error:.3g} of its norm; at most {limit:.3g}")
        reports = {"ours": result.report, "converted": report}
        return {
            **{f"{name}_us": rounded(each.seconds * 1e6) for name, each in found.items()},
            **bench.sensors(),
            "input": list(x.shape),
            "errors": {name: float(f"{each.error:.3g}") for name, each in found.items()},
            "peak_bytes": {name: each.peak_bytes for name, each in found.items()},
            "left_on_torch": {name: _left_on_torch(each) for name, each in reports.items()},
        }

    def _network(self, device: torch.device) -> tuple[nn.Module, Tensor]:
        model, x = network(self.workload, self.small, device)
        trains = self.variant == "training"
        return model.train(trains).requires_grad_(trains), x


def _converted(model: nn.Module, x: Tensor, report: ck.Report) -> Step:
    step = Step(model, [x], {})
    ck.convert(step.module, report=report)
    return step


def _left_on_torch(report: ck.Report) -> list[str]:
    return [f"{each.layer}: {each.reason}" for each in report if each.reason]
