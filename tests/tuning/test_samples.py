from typing import get_args

import pytest

from cute_kernels import planning
from cute_kernels.architectures import ARCHITECTURES, Gpu
from cute_kernels.problems.tasks import Task
from cute_kernels.specs.gemm import GemmSpec
from cute_kernels.specs.kernel import KernelSpec
from cute_kernels.tuning.samples import sample_choices

ROUTES = {"gemm", "swapped", "im2col", "gather", "unfold1", "unfold2", "depthwise", "epilogue", "pointwise", "sum"}


def families(kind):
    own = {kind.family} if isinstance(kind.family, str) and kind.__module__.startswith("cute_kernels") else set()
    return own.union(*map(families, kind.__subclasses__()))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("arch", ARCHITECTURES.values(), ids=ARCHITECTURES)
def test_they_cover_every_task_route_mainloop_and_family(arch, dtype):
    samples = list(sample_choices(arch, dtype))
    specs = {spec for task, choice in samples for spec in planning.plan(task, Gpu.named(arch.name), choice).kernels}
    gemms = [spec for spec in specs if isinstance(spec, GemmSpec)]
    assert {type(task) for task, _ in samples} == set(get_args(Task))
    assert {choice.route for _, choice in samples} >= ROUTES | (set() if dtype == "float32" else {"halo", "halo_fed"})
    assert {spec.family for spec in specs} == families(KernelSpec)
    assert len({spec.mainloop for spec in gemms}) >= 2 + arch.wgmma
    assert {spec.cluster for spec in gemms} == {1, arch.max_cluster}
    assert any(choice.splits > 1 for _, choice in samples) and len(gemms) <= 40
