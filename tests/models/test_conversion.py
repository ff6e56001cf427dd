import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad

import cute_kernels as ck
from cute_kernels import planning
from cute_kernels.problems.tasks import Forward
from cute_kernels.registry.records import Tuned
from cute_kernels.runtime import forget_plans
from tests.harness import assert_one_rounding, on_gpu, random_normal

from .modelling import Compiled, assert_matches, in_float64


class CausalConv(nn.Conv1d):
    def forward(self, x, gain=1):
        return super().forward(F.pad(x, (2, 0))) * gain


class StandardizedConv(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight * 2, self.bias, padding=1)


def layer_on(gpu, layer):
    return layer.to(gpu.device, torch.bfloat16)


@pytest.mark.sampled(default=2)
@pytest.mark.parametrize(
    ("make", "shape", "arguments"),
    [
        (lambda: nn.Linear(16, 24), (3, 5, 16), {}),
        (lambda: nn.Conv2d(16, 16, 3, padding=(1, 2), padding_mode="reflect"), (2, 16, 5, 6), {}),
        (lambda: nn.Conv2d(16, 16, 3, padding="same", padding_mode="circular"), (16, 5, 6), {}),
        (lambda: nn.ConvTranspose2d(16, 16, 3, 2, 1), (2, 16, 5, 6), {"output_size": (10, 11)}),
        (lambda: CausalConv(16, 16, 3), (2, 16, 9), {"gain": 2}),
        (lambda: StandardizedConv(16, 16, 3), (2, 16, 5, 6), {}),
    ],
)
def test_layer_runs_its_own_forward_on_the_kernels(make, shape, arguments):
    with on_gpu() as gpu, torch.no_grad():
        layer, x = layer_on(gpu, make()), random_normal(shape, device=gpu.device)
        expected, kind = in_float64(layer)(in_float64(x), **arguments), type(layer)
        assert ck.convert(layer, strict=True) is layer and type(layer) is kind
        assert_one_rounding(layer(x, **arguments), expected)
        assert gpu.launches


def test_hooks_and_parametrizations_keep_working():
    with on_gpu() as gpu, torch.no_grad():
        layer = layer_on(gpu, nn.utils.parametrizations.weight_norm(nn.Conv2d(16, 16, 3)))
        layer.register_forward_pre_hook(lambda module, args: (-args[0],))
        layer.register_forward_hook(lambda module, args, result: result * 2)
        x = random_normal((2, 16, 5, 6), device=gpu.device)
        expected = in_float64(layer)(in_float64(x))
        assert_matches(ck.convert(layer, strict=True)(x), expected)
        nn.utils.parametrize.remove_parametrizations(layer, "weight")
        gpu.launches.clear()
        assert_matches(layer(x), expected)
        assert gpu.launches


def test_training_under_autocast():
    with on_gpu() as gpu:
        layer = nn.Conv2d(16, 16, 3, padding=1).to(gpu.device)
        x, exact = random_normal((2, 16, 5, 6), "float32", gpu.device), in_float64(layer)
        with torch.autocast(gpu.device.type, torch.bfloat16):
            result = ck.convert(layer, strict=True)(x)
        result.float().square().sum().backward()
    exact(in_float64(x)).square().sum().backward()
    assert result.dtype == torch.bfloat16
    assert_matches((layer.weight.grad, layer.bias.grad), (exact.weight.grad, exact.bias.grad), roundings=3)


def test_lazy_layer():
    with torch.device("meta"):
        layer = ck.convert(nn.LazyConv2d(8, 3, dtype=torch.bfloat16), strict=True, channels_last=True)
        assert layer(torch.empty(2, 8, 5, 6).bfloat16()).shape == (2, 8, 3, 4)


def test_revert_restores_a_forward_that_was_already_replaced():
    layer = nn.Linear(4, 4)
    layer.forward = patched = lambda x: -x
    assert ck.convert(layer)(torch.ones(4)).tolist() == [-1] * 4
    assert ck.revert(layer).forward is patched


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copy_runs_with_its_own_weights(duplicate):
    with on_gpu() as gpu, torch.no_grad():
        twin = duplicate(ck.convert(layer_on(gpu, nn.Linear(16, 24)), strict=True))
        twin.weight.zero_()
        assert torch.equal(twin(random_normal((1, 16), device=gpu.device))[0], twin.bias)
        assert len(gpu.launches) == 1


def test_report_gives_each_layers_decision():
    model = nn.ModuleDict({"fast": nn.Linear(8, 8).bfloat16(), "exact": nn.Linear(8, 8).double()})
    model["idle"], report = nn.Linear(8, 8), ck.Report()
    ck.convert(model.to("meta"), report=report)
    for name in ("fast", "exact", "fast"):
        model[name](torch.empty_like(model[name].weight))
    assert str(report).splitlines() == [
        "fast   [8, 8]  1 launch  cute_kernels",
        "exact                    torch: the kernels take bfloat16, float16, float32, not float64",
        "idle                     torch: its forward has not made a convolution or linear call yet",
        "1 of 3 on cute_kernels: 1 launch",
    ]


@pytest.mark.sampled(default=3)
@pytest.mark.parametrize("groups", [1, 16])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_report_counts_what_is_launched_and_copied(groups, channels_last, layout):
    with on_gpu() as gpu, torch.no_grad():
        layer, report = layer_on(gpu, nn.Conv2d(16, 16, 3, padding=1, groups=groups)), ck.Report()
        x = random_normal((2, 16, 5, 6), device=gpu.device).contiguous(memory_format=layout)
        expected = in_float64(layer)(in_float64(x))
        result = ck.convert(layer, report=report, channels_last=channels_last)(x)
    assert_one_rounding(result, expected)
    assert result.is_contiguous() == (x.is_contiguous() and not channels_last)
    images = (x, result) if groups > 1 else (x,)  # a planar kernel stores the result where it lies
    copied = [each for each in images if each.is_contiguous()] + [layer.weight] * (groups > 1 or not channels_last)
    (decision,) = report
    assert decision.launches == len(gpu.launches) == 1 + (len(copied) if groups > 1 else bool(copied))
    assert decision.copied_bytes == sum(tensor.nbytes for tensor in copied)


def test_report_gives_the_costs_of_a_compiled_model():
    with torch.device("meta"), torch.no_grad():
        report, x = ck.Report(), torch.empty(2, 12, dtype=torch.bfloat16)
        torch._dynamo.reset()
        torch.compile(nn.Linear(12, 8).bfloat16(), backend="cute_kernels", options={"report": report})(x)
    (decision,) = report
    assert (decision.launches, decision.copied_bytes) == (2, (2 + 8) * 16 * 2)  # rows of 12 are padded to whole vectors
    assert str(report).endswith("1 of 1 on cute_kernels: 2 launches, 320 bytes copied")


def test_model_on_the_cpu_stays_on_torch_unless_strict():
    layer, x = nn.Linear(8, 8).bfloat16(), random_normal((2, 8))
    expected = layer(x)
    assert torch.equal(ck.convert(layer)(x), expected)
    with pytest.raises(ck.UnsupportedProblem, match=r"(?i)layer Linear would stay on torch.*cpu"):
        ck.convert(layer, strict=True)(x)


def test_bad_input_gets_torchs_own_error():
    with on_gpu() as gpu:
        layer = ck.convert(layer_on(gpu, nn.Conv2d(16, 16, 3)))
        with pytest.raises(RuntimeError, match="to have 16 channels"):
            layer(random_normal((2, 8, 5, 6), device=gpu.device))
        with pytest.raises(RuntimeError, match="should be the same"):
            layer(random_normal((2, 16, 5, 6), "float16", gpu.device))
        layer.weight = nn.Parameter(layer.weight[..., 0])
        with pytest.raises(RuntimeError):
            layer(random_normal((2, 16, 5), device=gpu.device))


def test_vmap_stays_on_torch():
    with on_gpu() as gpu:
        layer, x = layer_on(gpu, nn.Linear(16, 24)), random_normal((2, 3, 16), device=gpu.device)
        expected = torch.vmap(layer)(x)
        assert torch.equal(torch.vmap(ck.convert(layer))(x), expected)


def test_forward_mode_differentiation_stays_on_torch():
    with on_gpu() as gpu, forward_ad.dual_level():
        layer, x = layer_on(gpu, nn.Linear(16, 24)), random_normal((3, 16), device=gpu.device)
        expected = forward_ad.unpack_dual(layer(forward_ad.make_dual(x, -x)))
        assert all(map(torch.equal, forward_ad.unpack_dual(ck.convert(layer)(forward_ad.make_dual(x, -x))), expected))


def decision_by_both_routes(layer, x):
    report, compiled = ck.Report(), Compiled(copy.deepcopy(layer))
    results = ck.convert(layer, report=report)(x), compiled(x)
    assert_matches(results, [in_float64(layer)(in_float64(x))] * 2)
    (converted,), (fused,) = report, compiled.report
    assert converted.reason == fused.reason
    return converted


@pytest.fixture
def matmul():
    before = torch.backends.cuda.matmul.fp32_precision
    yield torch.backends.cuda.matmul
    torch.backends.cuda.matmul.fp32_precision = before


def test_float32_follows_torchs_precision_switch(matmul):
    with on_gpu() as gpu, torch.no_grad():
        layer, x = nn.Linear(16, 24).to(gpu.device), random_normal((4, 16), "float32", gpu.device)
        matmul.fp32_precision = "ieee"
        assert "float32" in decision_by_both_routes(layer, x).reason and not gpu.launches
        matmul.fp32_precision = "tf32"
        assert decision_by_both_routes(ck.revert(layer), x).reason is None and len(gpu.launches) == 2


def test_layer_that_tuning_measured_as_slower_stays_on_torch(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTE_KERNELS_REGISTRY", str(tmp_path))
    task = Forward(ck.LinearProblem((4, 16), (24, 16), bias=True))
    with on_gpu() as gpu, torch.no_grad():
        layer, x = layer_on(gpu, nn.Linear(16, 24)), random_normal((4, 16), device=gpu.device)
        where, choice = gpu.description, planning.plan(task, gpu.description).choice
        for ours_us, reason, launches in ((13, "tuning measured 13.0 us against torch's 12.0 us", 0), (11, None, 2)):
            ck.Registry(tmp_path).tunings.put(Tuned(task, where.arch.name, where.sm_count, choice, ours_us, 12))
            forget_plans()
            assert (decision_by_both_routes(ck.revert(layer), x).reason, len(gpu.launches)) == (reason, launches)


def test_what_is_no_module_is_refused():
    with pytest.raises(TypeError, match=r"must be an nn\.Module"):
        ck.convert(nn.Linear(8, 8).forward)
