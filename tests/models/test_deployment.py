"""The deployment story: record on meta, precompile, copy the registry, and serve from it with no compiler."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

import cute_kernels as ck
from tests.harness import on_gpu, random_normal

from .modelling import Compiled, assert_matches, in_float64, randomize_norms


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.Linear(16, 8)

    def forward(self, x):
        return self.head(nn.functional.hardswish(self.norm(self.conv(x)) + x).mean((2, 3)))


def serve():
    """Runs in the serving process, by both routes, at the recorded batch size and at another."""
    with on_gpu() as gpu, torch.no_grad():
        model = randomize_norms(Model()).to(gpu.device, torch.bfloat16).eval()
        exact = in_float64(model)
        for run in (ck.convert(model, strict=True), Compiled(model)):
            for batch in (4, 3):
                x, launches = random_normal((batch, 16, 6, 7), device=gpu.device), len(gpu.launches)
                assert_matches(run(x), exact(in_float64(x)), roundings=3)
                assert len(gpu.launches) >= launches + 2


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}


def test_record_precompile_copy_and_serve(tmp_path):
    with on_gpu() as gpu:
        arch = gpu.description.arch.name
    with torch.device("meta"):
        model, x = ck.convert(Model().bfloat16().eval()), torch.empty(4, 16, 6, 7, dtype=torch.bfloat16)
    torch._dynamo.reset()
    with ck.record() as workload, torch.no_grad():
        model(x)
        torch.compile(model, backend="cute_kernels")(x)
    workload.save(tmp_path / "model.json")

    built, served = tmp_path / "built", tmp_path / "served"
    precompile = [sys.executable, "-c", "from cute_kernels.cli import main; main()", "precompile"]
    subprocess.run([*precompile, tmp_path / "model.json", "--arch", arch, "--registry", built], check=True)
    shutil.copytree(built, served)
    shutil.rmtree(built)
    for path in (*served.rglob("*"), served):
        path.chmod(0o555 if path.is_dir() else 0o444)
    before = snapshot(served)  # permissions do not stop root

    script = f"import sys; sys.modules['cutlass'] = None; from {__name__} import serve; serve()"
    environment = {**os.environ, "CUTE_KERNELS_REGISTRY": str(served), "CUTE_KERNELS_JIT": "0"}
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=Path(__file__).parents[2], check=True)
    assert snapshot(served) == before
