"""Norms, built in and written out, and reductions that only resemble them."""

from math import prod

from ..draft import require
from .operands import narrowed, parameter_along


def _eps(d, count):
    """A norm of very few values divides by almost nothing, and would magnify rounding until it hid any fault."""
    return d.pick(1e-5, 1e-5, 1e-2, 0.25) if count >= 8 else 0.25


def _groups(d, a):
    return d.pick(*(each for each in (1, 2, 2, 4, 8, a.extent(1)) if a.extent(1) % each == 0))


def _apply(d, a, layer):
    return d.let(f"{d.attribute('norm', layer)}({narrowed(d, a)})")


def group_norm(d, a):
    groups = _groups(d, a)
    eps = _eps(d, prod(a.shape[1:]) // groups)
    return _apply(d, a, f"nn.GroupNorm({groups}, {a.extent(1)}, eps={eps}, affine={d.sometimes(0.7)})")


def instance_norm(d, a):
    require(3 <= a.rank <= 5)
    options = f"eps={_eps(d, prod(a.shape[2:]))}, affine={d.sometimes(0.6)}, track_running_stats={d.sometimes(0.25)}"
    return _apply(d, a, f"nn.InstanceNorm{a.rank - 2}d({a.extent(1)}, {options}){d.pick('', '', '', '.eval()')}")


def batch_norm(d, a):
    require(2 <= a.rank <= 5)
    options = f"eps={_eps(d, prod(a.shape) // a.shape[1])}, momentum={d.pick(0.1, 0.5)}, affine={d.sometimes(0.8)}"
    options += ", track_running_stats=False" * d.sometimes(0.1)
    return _apply(d, a, f"nn.BatchNorm{max(a.rank - 2, 1)}d({a.extent(1)}, {options}){d.pick('', '.eval()')}")


def rectified_batch_norm(d, a):
    """In training, the backward pass takes such an activation's mask from the norms' inputs."""
    normed = batch_norm(d, a)
    if d.sometimes(0.3):
        normed = d.let(f"{normed} + {d.pick(batch_norm, lambda _, same: same)(d, a)}")
    return d.let(d.pick(f"F.relu({normed})", f"F.relu_({normed})", f"F.leaky_relu_({normed}, {d.pick(0.25, 0.0)})"))


def layer_norm(d, a):
    """Over the last axes, which may first be the channels moved there."""
    moved = a.rank > 2 and d.sometimes(0.4)
    a = d.let(f"{a}.movedim(1, -1)") if moved else a
    shape = [a.extent(axis) for axis in range(-d.pick(1, 1, 1, 1, 2, 3), 0)]
    options = f"eps={_eps(d, prod(shape))}, elementwise_affine={d.sometimes(0.7)}"
    result = _apply(d, a, f"nn.{d.pick('LayerNorm', 'RMSNorm')}({shape}, {options})")
    return d.let(f"{result}.movedim(-1, 1)") if moved and d.sometimes(0.7) else result


def _axes(d, a):
    require(a.rank > 1)
    pixels, any_axes = tuple(range(2, a.rank)), d.chance.sample(range(a.rank), d.chance.randint(1, a.rank))
    return d.pick((1,), (-1,), pixels or (0,), (0, *pixels), (1, *pixels), tuple(sorted(any_axes)))


def _normalized(d, a, axes):
    eps, over = _eps(d, prod(a.shape[axis] for axis in axes)), f"{axes}, keepdim=True"
    match d.pick("var", "centred", "moments", "rms", "length"):
        case "var":
            mean, variance = d.let(f"{a}.mean({over})"), d.let(f"{a}.var({over}, correction={d.pick(0, 0, 1)})")
            return d.let(f"({a} - {mean}) * torch.rsqrt({variance} + {eps})")
        case "centred":
            centred = d.let(f"{a} - {a}.mean({over})")
            return d.let(f"{centred} / torch.sqrt({centred}.pow(2).mean({over}) + {eps})")
        case "moments":
            mean, square = d.let(f"{a}.mean({over})"), d.let(f"({a} * {a}).mean({over})")
            return d.let(f"({a} - {mean}) * (({square} - {mean} * {mean}).clamp(min=0) + 0.25).rsqrt()")
        case "rms":
            return d.let(f"{a} * torch.rsqrt({a}.square().{d.pick('mean', 'mean', 'sum')}({over}) + {eps})")
        case _:
            return d.let(f"F.normalize({a}, dim={axes[0]}, eps=0.25)")


def written_out(d, a):
    widened = d.dtype.itemsize == 2 and d.sometimes(0.4)
    source = d.let(f"{a}.to(wide)") if widened else a
    if d.sometimes(0.3):
        split = d.pick(f"reshape({a}.shape[0], {_groups(d, a)}, -1)", f"unflatten(1, ({_groups(d, a)}, -1))")
        grouped = d.let(f"{source}.{split}")
        require(grouped.rank > 2)
        result = d.let(f"{_normalized(d, grouped, tuple(range(2, grouped.rank)))}.reshape({a}.shape)")
    else:
        result = _normalized(d, source, _axes(d, a))
    result = d.let(f"{result}.to(dtype)") if widened else result
    if d.sometimes(0.5):
        axis = d.pick(1, 1, -1)
        result = d.let(f"{result} * {parameter_along(d, a, axis)} + {parameter_along(d, a, axis)}")
    return result


def reduction(d, a):
    axes = _axes(d, a)
    reduced = d.let(f"{a}.{d.pick('mean', 'mean', 'sum', 'amax')}({axes}, keepdim={d.sometimes(0.7)})")
    return d.let(d.pick(f"{a} - {reduced}", f"{a} * {reduced}.sigmoid()")) if d.sometimes(0.7) else reduced


def softmax(d, a):
    return d.let(f"{a}.softmax({d.pick(1, -1)})")


NORMS = {group_norm: 5, instance_norm: 2, batch_norm: 3, rectified_batch_norm: 2, layer_norm: 4, written_out: 4}
NORMS |= {reduction: 1.5, softmax: 0.3}
