"""Settings for the whole run. A GPU host may have neither Hypothesis nor the DSL, so nothing here needs them."""

import importlib.util
import os
import tempfile

# Set before numpy and torch start their thread pools, and inherited by every process that a test starts.
for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ[variable] = "1"

# With no GPU, Inductor's C++ stands in for its Triton. Vectorised for AVX2 by g++ 12, it pads bfloat16 wrongly.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"

# Tests share a registry, so a plan would otherwise depend on which of them ran first.
os.environ["CUTE_KERNELS_REUSE"] = "0"

if importlib.util.find_spec("hypothesis"):
    from hypothesis import HealthCheck, settings

    settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
    settings.load_profile("seeded")


def pytest_configure(config):
    """One registry serves the run, so each kernel compiles once. xdist workers inherit it through the environment."""
    if not os.environ.get("CUTE_KERNELS_REGISTRY"):
        folder = tempfile.TemporaryDirectory(prefix="cute-kernels-registry-")
        config.add_cleanup(folder.cleanup)
        os.environ["CUTE_KERNELS_REGISTRY"] = folder.name
