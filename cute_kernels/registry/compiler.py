"""The registry's one way to the DSL, which may not be installed."""

import functools
import importlib
import threading

from ..spec import Binary, KernelSpec

_ONE_AT_A_TIME = threading.Lock()


class CompilerMissing(RuntimeError):
    pass


def compile_binary(spec: KernelSpec, arch: str) -> Binary:
    try:
        importlib.import_module("cutlass.cute")
    except ImportError as error:
        raise CompilerMissing(f"nvidia-cutlass-dsl cannot be imported ({error})") from error
    with _ONE_AT_A_TIME:
        return _compile(spec, arch)


@functools.lru_cache(maxsize=128)  # spares racing threads, and a registry that cannot be written, a second compilation
def _compile(spec: KernelSpec, arch: str) -> Binary:
    from ..kernels.compile import compile_kernel

    return compile_kernel(spec, arch)
