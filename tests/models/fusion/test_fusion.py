"""What the pass fuses besides a plain chain: views, padding, gates, concatenation, attention and the backward graph."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import cute_kernels as ck
from tests.harness import on_gpu, random_normal
from tests.models.modelling import Block, Compiled, assert_matches, calls, check, fused_on_meta, in_float64


def work(graph):
    """Without layout copies, which Inductor folds into their neighbours."""
    return [name for name in calls(graph) if name != "clone"]


def snake(m, x):
    h = m.a(x)
    flat, alpha = h.reshape(h.shape[0], 16, -1), m.gain[None, :, None]
    return (flat + torch.sin(alpha * flat).pow(2)).reshape(h.shape)


def layer_scale(m, x):
    return x + (m.gain * m.linear(x.permute(0, 2, 3, 1))).permute(0, 3, 1, 2)


def tokens_to_image(m, x):
    h = m.linear(x.flatten(2).mT.contiguous())
    return h.reshape(x.shape[0], *x.shape[2:], 16).permute(0, 3, 1, 2).contiguous() + x


THROUGH_VIEWS = {snake: "mul sin pow add", layer_scale: "mul add", tokens_to_image: "contiguous add"}


@pytest.mark.sampled(default=2)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", THROUGH_VIEWS, ids=lambda function: function.__name__)
def test_through_views_that_rename_axes(function, dynamic):
    compiled, _ = check(function, [THROUGH_VIEWS[function]], dynamic=dynamic)
    assert len(work(compiled.graphs[0])) == 1


def test_operand_that_cuts_across_the_products_axes_ends_the_chain():
    assert fused_on_meta(lambda m, x: m.a(x).relu().reshape(2, 30, 16) * m.gain).fused == ["relu"]


@pytest.mark.sampled(default=2)
@pytest.mark.parametrize(
    ("pad", "padding"),
    [
        (lambda x: F.pad(x, (2, 0, 0, 1)), ((1, 2), (3, 1))),
        (lambda x: F.pad(x, (1, 1)), ((1, 1), (2, 2))),
        (lambda x: F.pad(x, (1, 1), value=1.0), None),
        (lambda x: F.pad(x, (-1, 1)), None),
        (lambda x: F.pad(x, (1, 1, 0, 0), mode="reflect"), None),
        (lambda x: F.pad(x[:, 2:], (0, 0, 1, 0, 1, 1)), None),
    ],
)
def test_zero_padding_of_the_image_becomes_the_convolutions(pad, padding):
    compiled, _ = check(lambda m, x: m.a(pad(x)), [""])
    assert [decision.problem.padding for decision in compiled.report] == [padding or ((1, 1), (1, 1))]
    assert (work(compiled.graphs[0]) == ["conv"]) == bool(padding)


def geglu(m, x):
    value, gate = m.wide(x.movedim(1, -1).contiguous()).chunk(2, -1)
    return value * F.gelu(gate)


def swiglu_by_slices(m, x):
    h = m.wide(x.movedim(1, -1).contiguous())
    return F.silu(h[..., :16]) * h[..., 16:]


def glu(m, x):
    return F.glu(m.wide_conv(x), 1) + x


@pytest.mark.sampled(default=1)
@pytest.mark.parametrize(("function", "fused"), [(geglu, "gelu mul"), (swiglu_by_slices, "silu mul"), (glu, "glu add")])
def test_gating_is_one_launch(function, fused):
    compiled, _ = check(function, [fused])
    assert [decision.problem.gated for decision in compiled.report] == [True]
    assert len(work(compiled.graphs[0])) == 1


@pytest.mark.sampled(default=2)
@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: (h := m.wide_conv(x))[:, :16] * h[:, 16:] + h.sum(),
        lambda m, x: (h := m.wide_conv(x))[:, ::2] * h[:, 1::2],
        lambda m, x: (h := m.wide_conv(x))[:1] * h[1:],
        lambda m, x: [half.relu() for half in m.wide_conv(x).chunk(2, 1)],
    ],
)
def test_what_is_not_gating(function):
    assert [decision.problem.gated for decision in fused_on_meta(function).report] == [False]


def test_one_sibling_layer_takes_the_other_as_an_operand():
    compiled = fused_on_meta(lambda m, x: F.silu(m.a(x)) * m.b(x))
    assert work(compiled.graphs[0]) == ["conv", "conv"]


def test_frozen_linear_layer_on_rows_that_cannot_be_merged():
    with on_gpu() as gpu:
        model = Block(lambda m, x: m.linear(x.transpose(0, 1)).relu()).to(gpu.device, torch.bfloat16)
        x, compiled = random_normal((3, 5, 16), device=gpu.device), Compiled(model.requires_grad_(False))
        assert_matches(compiled(x), in_float64(model)(in_float64(x)))
    assert [(decision.problem.bias, *decision.fused) for decision in compiled.report] == [(True, "relu")]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)

    def forward(self, x, src_key_padding_mask):
        return x + self.attention(x, x, x, src_key_padding_mask, need_weights=False)[0]


@pytest.mark.sampled(default=1)
@pytest.mark.parametrize(
    ("make", "products"),
    [(Attention, 2), (lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 4)],
    ids=["attention", "encoder layer"],
)
def test_projections_inside_attention(make, products):
    torch.manual_seed(0)
    with on_gpu() as gpu, torch.no_grad():
        model, x = make().to(gpu.device, torch.bfloat16).eval(), random_normal((2, 5, 16), device=gpu.device)
        hidden = torch.arange(5) >= torch.tensor([[3], [5]])
        compiled = Compiled(lambda x, hidden: model(x, src_key_padding_mask=hidden), fullgraph=True)
        expected = in_float64(model)(in_float64(x), src_key_padding_mask=hidden)
        assert_matches(compiled(x, hidden.to(gpu.device)), expected, roundings=3)
        assert len(gpu.launches) == len(compiled.fused) == products


def attend(m, x):
    query = m.linear(x).unflatten(-1, (2, 8)).transpose(1, 2)
    return F.scaled_dot_product_attention(query, query * 1.5, query.flip(2))


def test_attention_on_meta_records_what_a_device_runs():
    on_meta = fused_on_meta(attend, shape=(2, 5, 16))
    with on_gpu() as gpu, torch.no_grad():
        on_device = Compiled(Block(attend).to(gpu.device, torch.bfloat16))
        on_device(random_normal((2, 5, 16), device=gpu.device))
    assert [decision.problem for decision in on_meta.report] == [decision.problem for decision in on_device.report]


def bottleneck(m, x):
    h = x.tanh()
    return m.b(F.gelu(m.a(h))) + h


def perceptron(m, x):
    h = x.movedim(1, -1).contiguous()
    return F.linear(F.silu(m.wide(h)), m.wide.weight.T) + h


def strided(m, x):
    h = F.conv2d(F.silu(x), m.a.weight, stride=2)
    return F.conv_transpose2d(F.silu(h), m.a.weight, stride=2)


@pytest.mark.sampled(default=1)
@pytest.mark.parametrize("function", [bottleneck, perceptron, strided], ids=lambda function: function.__name__)
def test_data_gradient_takes_the_activations_gradient_and_the_residuals(function):
    def gradients(model, run, x):
        result = run(x.requires_grad_())
        upstream = random_normal(result.shape, seed=1).to(result)
        return torch.autograd.grad(
            result, (x, model.wide.weight if function is perceptron else model.a.weight), upstream
        )

    with on_gpu() as gpu:
        model, x = Block(function).to(gpu.device, torch.bfloat16), random_normal((2, 16, 5, 6), device=gpu.device)
        compiled, exact = Compiled(model, fullgraph=True), in_float64(model)
        assert_matches(gradients(model, compiled, x), gradients(exact, exact, in_float64(x)), roundings=3)
    backward = work(compiled.graphs[1])
    assert backward.count("conv") + backward.count("linear") == 2
    assert not {"erf", "sigmoid", "mul", "mm", "convolution_backward"} & set(backward)


def test_recording_has_the_backward_graphs_problems():
    torch._dynamo.reset()
    model = torch.compile(Block(bottleneck).to("meta", torch.bfloat16), backend="cute_kernels")
    with ck.record() as workload:
        model(torch.empty(2, 16, 5, 6, device="meta", requires_grad=True).bfloat16()).sum().backward()
    assert [layer.problem.transposed for layer in workload.layers] == [False, False, True, True]


@pytest.mark.sampled(default=1)
@pytest.mark.parametrize(
    ("name", "shapes", "options"),
    [
        ("linear", [(3, 5, 16), (24, 16)], {}),
        ("conv2d", [(2, 16, 9, 8), (24, 16, 3, 3)], {"stride": 2}),
        ("conv_transpose1d", [(2, 16, 9), (16, 8, 4)], {"stride": 2}),
    ],
)
def test_flops_are_counted_as_torchs_are(name, shapes, options):
    def count(function):
        tensors = [torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True) for shape in shapes]
        with FlopCounterMode(display=False) as counter:
            function(*tensors, **options).sum().backward()
        return counter.get_total_flops()

    assert count(getattr(ck, name)) == count(getattr(F, name)) > 0
