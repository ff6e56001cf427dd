"""Binds plans to tensors and a stream, and launches them."""

from .binding import BoundPlan, bind
from .cache import forget_plans, run

__all__ = ["BoundPlan", "bind", "forget_plans", "run"]
