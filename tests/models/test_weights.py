"""The rest of a program does not see how `convert` stores weights."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parameters_to_vector

import cute_kernels as ck
from tests.harness import on_gpu, random_normal

from .modelling import assert_matches, in_float64


def layers():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(4, 6, 3),
        nn.ConvTranspose2d(6, 4, 3),
        nn.Conv1d(4, 6, 3),
        nn.Conv3d(4, 6, 2),
        nn.Conv2d(8, 8, 3, groups=8),
    )
    return model.eval()


def laid_out(model):
    return [not layer.weight.is_contiguous() for layer in model]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)


def test_weights_are_laid_out_and_stay_tied():
    model = layers()
    model[1].weight = tied = model[0].weight
    before = copy.deepcopy(model.state_dict())
    ck.convert(ck.convert(model))
    assert model[0].weight is tied and model[1].weight is tied
    assert [layer.weight.stride(1) for layer in model[:4]] == [1] * 4 and model[4].weight.stride(0) == 1
    assert_same(model.state_dict(), before)
    assert_same(dict(ck.revert(model).named_parameters(remove_duplicate=False)), before)
    assert model[1].weight is tied


def test_weights_that_others_hold_keep_their_layout():
    model = nn.Sequential(*(nn.Conv2d(4, 4, 3) for _ in range(3)), nn.Identity()).eval()
    model[1].weight = nn.Parameter(model[0].weight.detach())
    model[3].borrowed = model[2].weight
    ck.convert(model)
    assert model[0].weight.data_ptr() == model[1].weight.data_ptr() and not any(laid_out(model[:3]))


@pytest.mark.parametrize(
    "prepare",
    [
        lambda model: ck.convert(model.train()),
        lambda model: ck.convert(model.train()).eval(),
        lambda model: ck.convert(model).train(),
        lambda model: ck.convert(model).train().eval(),
        lambda model: copy.deepcopy(ck.convert(model)).train(),
    ],
)
def test_a_model_that_has_been_in_train_mode_has_its_own_strides(prepare):
    assert_same(parameters_to_vector(prepare(layers()).parameters()), parameters_to_vector(layers().parameters()))


def test_state_dicts_are_saved_and_loaded():
    from safetensors.torch import load, save

    model, other = ck.convert(layers()), ck.convert(layers())
    nn.init.zeros_(other[0].weight)
    other.load_state_dict(load(save(model.state_dict())))
    assert_same(other.state_dict(), layers().state_dict())
    assert all(laid_out(model)) and all(laid_out(other))
    assert model.state_dict(keep_vars=True)["0.weight"] is model[0].weight
    other.load_state_dict(model.state_dict(), assign=True)
    assert_same(other.train().state_dict(), layers().state_dict())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_writes_to_a_state_dict_reach_the_model(mode):
    model, x = ck.convert(layers()), torch.ones(4, 5)
    with mode():
        [tensor.mul_(2) for tensor in model.state_dict().values()]
        assert torch.equal(model[0].weight, 2 * layers()[0].weight)
        held = model.state_dict()
        held["2.weight"].zero_()
        assert torch.equal(model[2](x)[:, 0], model[2].bias)
        model[0].weight.fill_(3)
        del held  # a copy that was only read is not written back
        assert (model[0].weight == 3).all()


def step(model, optimizer, seed):
    generator = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        weight.grad = torch.empty_like(weight).copy_(torch.randn(weight.shape, generator=generator))
    optimizer.step()


@pytest.mark.parametrize(
    "story",
    [
        "train adam step convert step",
        "adam step convert step step",
        "adam step convert train step eval step",
        "convert adam step train step",
        "convert adam step revert step",
        "convert adam step convert step",
        "train convert adam step resume step",
    ],
)
def test_a_fused_optimizer_takes_the_same_steps(story):
    def tell(converting):
        model = layers()
        for seed, event in enumerate(story.split()):
            if event == "adam":
                optimizer = torch.optim.Adam(model.parameters(), lr=0.1, fused=True)
            elif event == "step":
                step(model, optimizer, seed)
            elif event == "resume":  # from a checkpoint whose weights were channels-last, as they were in 0.1
                saved, optimizer = optimizer.state_dict(), torch.optim.Adam(model.parameters(), fused=True)
                if converting:
                    state = saved["state"][0]
                    state["exp_avg"] = state["exp_avg"].contiguous(memory_format=torch.channels_last)
                optimizer.load_state_dict(saved)
            elif event in ("train", "eval"):
                getattr(model, event)()
            elif converting:
                getattr(ck, event)(model)
        return model.state_dict()

    assert_same(tell(converting=True), tell(converting=False))


def test_an_optimizer_that_views_weights_and_leaves_frozen_layers_alone():
    model, x = ck.convert(layers()), torch.ones(1, 4, 5, 5)
    optimizer = torch.optim.LBFGS(model[0].parameters(), max_iter=3)

    def loss():
        optimizer.zero_grad()
        (value := model[0](x).square().mean()).backward()
        return value

    assert optimizer.step(loss) > loss()
    assert laid_out(model) == [False, True, True, True, True]


class Standardized(nn.Conv2d):
    def forward(self, x):
        mean = self.weight.view(self.out_channels, -1).mean(1)
        return self._conv_forward(x, self.weight - mean.view(-1, 1, 1, 1), self.bias)


def with_dora():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=8, target_modules=["0"], use_dora=True, init_lora_weights=False)
    return get_peft_model(nn.Sequential(nn.Conv2d(16, 16, 3, padding=1)), config)


@pytest.mark.parametrize("make", [lambda: Standardized(16, 16, 3, padding=1), with_dora])
@pytest.mark.parametrize("training", [False, True])
def test_code_that_views_a_layers_weight(make, training):
    with on_gpu() as gpu, torch.no_grad():
        model, x = (
            make().to(gpu.device, torch.bfloat16).train(training),
            random_normal((2, 16, 5, 6), device=gpu.device),
        )
        expected = in_float64(model)(in_float64(x))
        result = ck.convert(model, strict=True)(x)
    assert_matches(result, expected, roundings=3)
    assert gpu.launches and result.is_contiguous(memory_format=torch.channels_last)


def trained(rank=None):
    """The weights after two steps: by one process on the whole batch, or by each of two ranks on its half."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1)).eval()
    start, x = copy.deepcopy(model.state_dict()), random_normal((4, 16, 5, 6), "float32")
    ck.convert(model, strict=True).train()
    if rank is not None:
        from torch.distributed.fsdp import fully_shard

        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        for part in (model[0], model):
            fully_shard(part, mesh=mesh)
        x = x.chunk(2)[rank]
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.9)
    with on_gpu() as gpu:
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16):
                model(x).float().square().mean().backward()
            optimizer.step()
        assert len(gpu.launches) >= 2 * 5
    weights = {name: value if rank is None else value.full_tensor() for name, value in model.state_dict().items()}
    return {name: weights[name] - start[name] for name in start}


def train_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    try:
        torch.save(trained(rank), f"{folder}/{rank}.pt")
    finally:
        dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the ranks share the CPU, where only the simulator runs kernels")
def test_two_ranks_under_fsdp_train_as_one_does(tmp_path):
    alone = trained()
    torch.multiprocessing.spawn(train_rank, (tmp_path,), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_same(first, second)
    assert_matches(first, in_float64(alone))  # each rank rounds its own gradient to bfloat16
