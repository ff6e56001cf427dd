"""`estimate`, on models whose bytes and multiply-adds can be counted by hand."""

import copy
import warnings

import pytest
import torch
from torch import nn

import cute_kernels as ck

SHAPE = (8, 64, 56, 56)
IMAGE_BYTES, WEIGHT_BYTES, BIAS_BYTES = 2 * 8 * 64 * 56 * 56, 2 * 64 * 64 * 9, 2 * 64
FLOPS = 2 * 8 * 56 * 56 * 64 * 64 * 9


@pytest.fixture(autouse=True)
def no_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("CUTE_KERNELS_REGISTRY", str(tmp_path))
    monkeypatch.setenv("CUTE_KERNELS_JIT", "0")


def prepared(model, shape=SHAPE, dtype=torch.bfloat16, device="cpu"):
    x = torch.empty(shape, dtype=dtype, device=device, memory_format=torch.channels_last)
    return model.to(device, dtype, memory_format=torch.channels_last), x


def totals(charges):
    return tuple(sum(getattr(each, name) for each in charges) for name in ("bytes", "flops", "launches"))


def conv_relu():
    return nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.ReLU()).eval()


def test_a_fused_activation_saves_one_pass(capsys, tmp_path):
    result = ck.estimate(*prepared(conv_relu()))
    assert totals(result.inductor) == (4 * IMAGE_BYTES + WEIGHT_BYTES + BIAS_BYTES, FLOPS, 2)
    assert totals(result.ours) == (2 * IMAGE_BYTES + WEIGHT_BYTES + BIAS_BYTES, FLOPS, 1)
    product = 1.5e-6 + FLOPS / 7e14
    assert result.speedup == pytest.approx((product + 1.5e-6 + (2 * IMAGE_BYTES + BIAS_BYTES) / 3e12) / product)
    printed = capsys.readouterr().out
    assert printed.startswith("ESTIMATE, not a measurement") and "not charged, since compilation is off" in printed
    result.chart(tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_a_weight_of_over_a_billion_elements_counts_whole_on_both_sides():
    layer = nn.Linear(1 << 15, 1 << 15, bias=False, dtype=torch.bfloat16, device="meta").eval()
    result = ck.estimate(layer, torch.empty(512, 1 << 15, dtype=torch.bfloat16, device="meta"))
    assert totals(result.inductor) == totals(result.ours) == ((1 << 31) + (1 << 26), 1 << 40, 1)


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = conv_relu()

    def once(self, x):
        x = self.block(x)
        torch._dynamo.graph_break()
        return x

    def forward(self, x, *, times, mask):
        for _ in range(times):
            x = self.once(x)
        return {"sums": (x * mask * torch.tensor([2.0], device=x.device)).cumsum(0)}


@pytest.mark.slow
def test_graph_breaks_and_keywords():
    model, x = prepared(Looping().eval(), device="meta")
    result = ck.estimate(model, x, times=3, mask=x)
    assert totals(result.inductor)[1] == totals(result.ours)[1] == 3 * FLOPS
    assert "has graph breaks" in str(result) and "cumsum, run eagerly" in str(result)


@pytest.mark.slow
@pytest.mark.parametrize("by_argument", [True, False])
def test_training_under_autocast_leaves_the_model_alone(by_argument):
    layers = nn.Conv2d(64, 64, 3, padding=1, bias=False), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 3, padding=1)
    model, x = prepared(nn.Sequential(*layers, nn.Dropout()), dtype=torch.float32)
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.autocast("cpu", torch.bfloat16, enabled=not by_argument):
        result = ck.estimate(model, x, autocast=torch.bfloat16 if by_argument else None)
    assert "training step" in result.subject and "autocast to bfloat16" in result.subject
    for charges in (result.inductor, result.ours):
        assert totals(charges)[1] == 5 * FLOPS  # the first layer has no input gradient
        assert {each.arithmetic for each in charges} == {"16-bit"} and not any(each.eager for each in charges)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(each.grad is None for each in model.parameters()) and torch.equal(random, torch.get_rng_state())


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, torch leaves the block as it was written")
@pytest.mark.parametrize("enabled", [True, False])
def test_a_cuda_autocast_block_is_never_guessed_at(enabled):
    with warnings.catch_warnings(action="ignore"), torch.autocast("cuda", torch.bfloat16, enabled):
        with pytest.raises(ValueError, match="pass autocast="):
            ck.estimate(*prepared(conv_relu(), dtype=torch.float32))
        with pytest.raises(ValueError, match="pass autocast="), ck.record():
            pass


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.12", reason="this torch has one limit for all compilations of a function")
def test_the_users_compiled_model_keeps_its_graphs_and_its_limit():
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return graph

    model, x = prepared(conv_relu(), (2, 64, 4, 4))
    compiled = torch.compile(model, backend=counting)
    compiled(x)
    with torch._dynamo.config.patch(recompile_limit=2):
        first, second = (ck.estimate(compiled, prepared(model, (size, 64, 8, 8))[1]) for size in (3, 6))
        assert 2 * totals(first.ours)[1] == totals(second.ours)[1]
        compiled(x)
        assert len(graphs) == 1
        compiled.bfloat16()(x.contiguous())
        assert len(graphs) == 2


@pytest.mark.slow
def test_a_layer_that_stays_on_torch_is_listed_with_the_reason():
    result = ck.estimate(nn.Sequential(nn.Linear(512, 512)).eval(), torch.empty(512, 512), arch="sm_100a")
    assert result.speedup == 1 and "0: float32 runs through TF32" in str(result) and "B200" in str(result)


@pytest.mark.slow
def test_a_depthwise_layer_is_priced_by_its_fmas_and_by_its_code(monkeypatch):
    pytest.importorskip("cutlass")
    monkeypatch.delenv("CUTE_KERNELS_JIT")
    result = ck.estimate(*prepared(nn.Conv2d(64, 64, 7, padding=3, groups=64, bias=False).eval()))
    fma_seconds = 8 * 64 * 56 * 56 * 49 / (132 * 128 * 1.83e9)
    assert fma_seconds > 2 * IMAGE_BYTES / 3e12 and "not charged" not in str(result)
    assert [charge.seconds for charge in result.inductor] == [pytest.approx(1.5e-6 + fma_seconds)]
    (product,) = (charge for charge in result.ours if charge.flops)
    assert product.bound > 0 and product.seconds == pytest.approx(1.5e-6 + max(product.bound, product.roofline))
    assert product.arithmetic != "fma" or product.bound > product.roofline == pytest.approx(fma_seconds)


@pytest.mark.slow
def test_a_launch_hidden_in_an_op_is_charged():
    model, x = prepared(nn.Conv2d(64, 64, 3, padding=1, bias=False).eval(), (64, 64, 56, 56))
    plain = ck.estimate(model, x)
    split = ck.estimate(model.train(), x)  # the weight gradient's partial sums are added by a launch of their own
    assert len(plain.ours) == 1 and any(each.planned and not each.flops for each in split.ours)
    assert totals(split.ours)[0] > totals(split.inductor)[0] and totals(split.ours)[1] == totals(split.inductor)[1]


@pytest.mark.parametrize(
    ("model", "arch", "error", "message"),
    [
        (lambda x: x, "sm_90a", TypeError, "nn.Module or a method"),
        (nn.LazyLinear(4), "sm_90a", ValueError, "run it once first"),
        (nn.ReLU(), "sm_75", ValueError, "sm_75"),
        (nn.ReLU(), 90, ValueError, "choose from sm_90a"),
    ],
)
def test_bad_input(model, arch, error, message):
    with pytest.raises(error, match=message):
        ck.estimate(model, torch.empty(4), arch=arch)
