"""From tasks to plans: routes, kernel configurations and their cost. Pure functions, with no tensors and no DSL."""

from .gemm.cost import Estimate, estimate
from .planner import choices, feeding_pays, plan, predicted_seconds, rank, tuning_candidates
from .simt.copies import copy_kernels

__all__ = [
    "Estimate",
    "choices",
    "copy_kernels",
    "estimate",
    "feeding_pays",
    "plan",
    "predicted_seconds",
    "rank",
    "tuning_candidates",
]
