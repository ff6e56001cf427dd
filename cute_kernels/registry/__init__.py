"""Compiled kernels on disk, and their lookup by problem."""

from .records import Request, Tuned
from .registry import Lookup, Registry
from .sources import note_import

__all__ = ["Lookup", "Registry", "Request", "Tuned"]

note_import()
