"""Workloads: the layers of a model, as a JSON file. The built-in ones lie beside this module."""

from .layers import Layer
from .workload import Workload, WorkloadError, built_in_names, load

__all__ = ["Layer", "Workload", "WorkloadError", "built_in_names", "load"]
