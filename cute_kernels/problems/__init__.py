"""What users ask for, and the tasks that it comes to: frozen data with no tensors in it."""

from .problem import MEMORY_FORMATS, ConvProblem, LinearProblem, Problem

__all__ = ["MEMORY_FORMATS", "ConvProblem", "LinearProblem", "Problem"]
