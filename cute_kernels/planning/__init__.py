"""From tasks to plans: routes, kernel configurations and their cost. Pure functions, with no tensors and no DSL."""

from .copies import copy_kernels
from .cost import Estimate, estimate
from .planner import choices, plan, tuning_candidates

__all__ = ["Estimate", "choices", "copy_kernels", "estimate", "plan", "tuning_candidates"]
