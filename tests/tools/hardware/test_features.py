import pytest

from cute_kernels.problems.tasks import Forward
from tests.harness import on_gpu
from tools.hardware import ledger
from tools.hardware.ledger import REFUSAL, SMOKE

from .test_smoke import LINEAR, check, conv

USES = {
    "plain": (Forward(LINEAR), "gemm", ""),
    "multicast": (Forward(LINEAR), "gemm", "b"),
    "im2col": (Forward(conv(2, 20, 3, stride=2)), "im2col", ""),
    "stride 5": (Forward(conv(2, 20, 3, stride=5)), "im2col", ""),
}


@pytest.mark.parametrize(
    ("failed", "probed", "skipped"),
    [
        ("test_cluster", "", ["multicast"]),
        ("test_im2col[3]", "", ["im2col", "stride 5"]),
        ("test_long_traversal_stride[8]", "", ["stride 5"]),
        ("test_long_traversal_stride[8]", "long_traversal_stride", []),
        ("test_warp_mma", "", []),
    ],
)
def test_a_failed_smoke_test_holds_back_only_what_uses_its_feature(tmp_path, monkeypatch, failed, probed, skipped):
    monkeypatch.setenv(ledger.VARIABLE, str(tmp_path / "tests.jsonl"))
    ledger.Ledger(tmp_path / "tests.jsonl", SMOKE).note(ledger.FAILED, f"test_smoke.py::{failed}")
    held_back = []
    for name, (task, route, multicast) in USES.items():
        try:
            with on_gpu(sm_count=2, probed=probed) as gpu:
                check(gpu, task, route, multicast=multicast)
        except pytest.skip.Exception as skip:
            assert REFUSAL in str(skip) and not gpu.launches
            held_back.append(name)
    assert held_back == skipped
