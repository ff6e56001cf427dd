"""Chooses for a saved program. `save` decides for an architecture, and `load` repeats the decisions that it lists."""

import warnings
from collections.abc import Iterable, Set
from itertools import chain

import torch

from .... import planning
from ....architectures import Gpu
from ....errors import UnsupportedProblem
from ....ops.support import refusal
from ....problems import Problem
from ....problems.tasks import Forward
from ...report import Decision
from ..graph.nodes import shape_of
from ..graph.pointwise import leave_to_torch
from ..match.fusion import Fusion
from ..match.products import Product
from .gains import Candidate, pays
from .selection import Options, candidates, unless_slower

_NOT_SAVED = "the file has no kernel for it, as when it was saved under another version of torch"


def choose_to_save(
    gpu: Gpu,
    saved: list[Problem],
    name: str,
    product: Product,
    preferred: Iterable[Fusion],
    others: Iterable[Fusion],
    options: Options,
) -> tuple[Decision, Fusion | None]:
    """Adds the chosen problems to `saved`. This machine's device, registry and TF32 switches have no say."""
    if reason := _cannot_be_saved(product, gpu):
        return Decision(name, None, reason), None
    chosen = next(each for each in candidates(preferred) if _runs(each, gpu) and pays(each, product.problem(), gpu))
    saved += chosen.problems
    return Decision(name, chosen.problems[0], fused=chosen.fusion.fused), chosen.fusion


def choose_as_saved(
    gpu: Gpu,
    saved: Set[Problem],
    device: torch.device,
    name: str,
    product: Product,
    preferred: Iterable[Fusion],
    others: Iterable[Fusion],
    options: Options,
) -> tuple[Decision, Fusion | None]:
    """Takes the saved fusion, or torch where `device` is better off with that. It never asks for another kernel."""
    if reason := _cannot_be_saved(product, gpu):
        return Decision(name, None, reason), None
    chosen = next((each for each in candidates(chain(preferred, others)) if saved >= set(each.problems)), None)
    if chosen is None:
        warnings.warn(f"layer {name} stays on torch: {_NOT_SAVED}; save it again", RuntimeWarning, stacklevel=2)
        return Decision(name, product.problem(), _NOT_SAVED), None
    if reason := refusal(chosen.problems[0], device):
        outcome: tuple[Decision, Fusion | None] = Decision(name, chosen.problems[0], reason), None
    else:
        outcome = unless_slower(name, chosen, device, options)
    if outcome[1] is None:
        leave_to_torch(chosen.fusion.members)  # in another layer, these would need a kernel that was not saved
    return outcome


def _cannot_be_saved(product: Product, gpu: Gpu) -> str | None:
    if not all(isinstance(extent, int) for extent in shape_of(product.weight)[-2 if product.geometry is None else 0 :]):
        return "both of its factors have dynamic sizes, so no set of kernels is sure to serve them all"
    try:
        planning.plan(Forward(product.problem()), gpu)
    except UnsupportedProblem as error:
        return str(error)
    return None


def _runs(candidate: Candidate, gpu: Gpu) -> bool:
    try:
        for problem in candidate.problems:
            planning.plan(Forward(problem), gpu)
    except UnsupportedProblem:
        return False
    return True
