"""Compiles Inductor's Triton kernels for sm_90, and launches their PTX in the simulator."""

from types import SimpleNamespace

import triton
from torch._inductor import config
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner, GridExpr
from triton.backends.compiler import GPUTarget

from tests.simulator import simulated_gpu
from tests.simulator.tests.harness import launch


def install():
    target = GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0))
    triton_helpers.set_driver_to_gpu = lambda: None
    CachingAutotuner.precompile = lambda *args, **kwargs: None  # it would compile every configuration, and load them
    CachingAutotuner.run = _run
    config.compile_threads = 1  # a worker process would have none of this
    config.use_static_cuda_launcher = False
    config.assert_indirect_indexing = False  # the simulator has no `call`, and checks every address itself


def _run(kernel, *args, stream=None, **_):
    """Takes the first configuration, where a GPU would time them all."""
    configuration, signature = kernel.configs[0], kernel.triton_meta["signature"]
    if not hasattr(kernel, "binary"):
        kernel.binary = kernel._precompile_config(configuration).kernel
    names = [name for name in signature if name not in configuration.kwargs]
    given = dict(zip([*names, *kernel.inductor_meta.get("extra_launcher_args", ())], args))
    arguments = [given[name] for name in names if signature[name] != "constexpr"]
    with simulated_gpu() as simulator:
        launch(
            simulator,
            kernel.binary.asm["ptx"],
            [*arguments, 0, 0],  # Triton adds two scratch pointers, which these kernels do not use
            grid=GridExpr.from_meta(kernel.inductor_meta, configuration).eval_slow(given),
            threads=32 * kernel.binary.metadata.num_warps,
            shared_bytes=kernel.binary.metadata.shared,
        )
