"""Binds plans to tensors and a stream, and launches them."""

from ..registry.sources import note_import
from .binding import BoundPlan, bind
from .cache import forget_plans

__all__ = ["BoundPlan", "bind", "forget_plans"]

note_import()
