"""Decides what becomes of a product: which fusion runs, or why it stays on torch."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import torch

from ....errors import UnsupportedProblem
from ....ops.support import DISGUISE, META, gpu_for, refusal
from ....problems import Problem
from ....problems.tasks import Forward, InputGradient, Task, WeightGradient
from ....registry import Registry
from ...estimates import estimated_loss
from ...layers import slower_than_torch
from ...report import Decision, Report
from ..graph.nodes import is_layer
from ..graph.pointwise import leave_to_torch
from ..match.fusion import Fusion
from ..match.products import Product
from .gains import Candidate, pays
from .layouts import in_cheapest_layout
from .losses import fusion_loss

_NOT_BUILT = "the registry has no kernel for it, and none can be compiled"


@dataclass(frozen=True)
class Options:
    report: Report | None = None
    strict: bool = False
    tune: bool = False
    scalars: bool = True  # whether a launch may take host numbers by value
    fold_upsample: bool = True
    choose: Callable[..., tuple[Decision, Fusion | None]] | None = None  # in place of this module's `choose`

    def in_graph(self, is_inference: bool) -> "Options":
        """The options for one graph. Training never folds upsampling, since its gradients use the unfolded weight."""
        return replace(self, fold_upsample=self.fold_upsample and is_inference)


def choose(
    name: str, product: Product, preferred: Iterable[Fusion], others: Iterable[Fusion], options: Options
) -> tuple[Decision, Fusion | None]:
    """Takes the first preferred fusion that can run. If it cannot be compiled, takes any that the registry has.

    With dynamic shapes, the sizes of the first call decide.
    """
    try:
        bare = product.problem()
    except UnsupportedProblem as error:
        return Decision(name, None, str(error)), None
    device = product.result.device
    if reason := refusal(bare, device):
        return Decision(name, bare, reason), None
    chosen = next(each for each in _runnable(preferred) if pays(each, bare, gpu_for(device)))
    if not all(_is_available(Forward(problem), device) for problem in chosen.problems):
        built = (each for each in _runnable(others) if all(_is_built(Forward(one), device) for one in each.problems))
        if found := next(built, None):
            chosen = found
        elif product.is_gradient or not is_layer(product.nodes[0]):
            return Decision(name, bare, _NOT_BUILT), None
        elif _was_built_otherwise({bare.bare(), chosen.problems[0].bare()}, device):
            message = (
                f"layer {name} stays on torch: the registry has it only with another epilogue; record the model again"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return Decision(name, bare, _NOT_BUILT), None
        # Otherwise the first call says which kernel is missing, and how to build it.
    if product.is_gradient and chosen.fusion.is_bare:
        return Decision(name, chosen.problems[0]), None
    fusion, problem = in_cheapest_layout(chosen.fusion, chosen.problems[0], gpu_for(device))
    return unless_slower(name, Candidate(fusion, (problem, *chosen.problems[1:])), device, options)


def unless_slower(
    name: str, chosen: Candidate, device: torch.device, options: Options
) -> tuple[Decision, Fusion | None]:
    fusion, problem = chosen.fusion, chosen.problems[0]
    if reason := slower_than_torch(problem, device, options.tune):
        return Decision(name, problem, reason), None
    if not options.strict and (reason := fusion_loss(fusion, problem, device)):
        # A recording fused these nodes here. In another layer they would need a kernel that was never recorded.
        leave_to_torch(fusion.members)
        return Decision(name, problem, reason), None
    return Decision(name, problem, fused=fusion.fused), fusion


def accepts_gradient(options: Options, task: InputGradient | WeightGradient, device: torch.device, layer: bool) -> bool:
    if refusal(task.problem, device) or not (layer or _is_available(task, device)):
        return False
    if slower_than_torch(task, device, options.tune):
        return False
    return options.strict or estimated_loss([task], device) is None


def candidates(fusions: Iterable[Fusion]) -> Iterator[Candidate]:
    for fusion in fusions:
        product = fusion.product
        try:
            problems = (fusion.problem(), *([product.correction.problem()] if product.doubled else []))
        except UnsupportedProblem:
            continue
        yield Candidate(fusion, problems)


def _runnable(fusions: Iterable[Fusion]) -> Iterator[Candidate]:
    for each in candidates(fusions):
        if not any(refusal(problem, each.fusion.product.result.device) for problem in each.problems):
            yield each


def _is_available(task: Task, device: torch.device) -> bool:
    return device in (META, DISGUISE) or Registry.default().can_compile() or _is_built(task, device)


def _is_built(task: Task, device: torch.device) -> bool:
    gpu = gpu_for(device)
    return Registry.default().lookup(task, gpu.arch.name, sm_count=gpu.sm_count).found


def _was_built_otherwise(bare: set[Problem], device: torch.device) -> bool:
    """Whether the registry has this layer with another epilogue, as when the model changed after it was recorded."""
    tasks = (request.task for request in Registry.default().requests if isinstance(request.task, Forward))
    return any(task.problem.bare() in bare and _is_built(task, device) for task in tasks)
