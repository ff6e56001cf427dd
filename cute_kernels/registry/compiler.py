"""The registry's one way to the DSL, which may not be installed."""

import functools
import importlib
import threading

from ..specs.kernel import Binary, KernelSpec

MISSING = "the compiler, nvidia-cutlass-dsl, is not installed or cannot be imported"
_ONE_AT_A_TIME = threading.Lock()


def is_installed() -> bool:
    """Imports the DSL, so ask only when there is something to compile."""
    try:
        importlib.import_module("cutlass.cute")
    except ImportError:
        return False
    return True


def compile_binary(spec: KernelSpec, arch: str) -> Binary:
    with _ONE_AT_A_TIME:
        return _compile(spec, arch)


@functools.lru_cache(maxsize=128)  # spares racing threads, and a registry that cannot be written, a second compilation
def _compile(spec: KernelSpec, arch: str) -> Binary:
    from ..kernels.compile import compile_kernel

    return compile_kernel(spec, arch)
