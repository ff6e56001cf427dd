"""Compiled kernels on disk, and their lookup by problem."""

from .records import Request, Tuned
from .registry import Lookup, Registry

__all__ = ["Lookup", "Registry", "Request", "Tuned"]
