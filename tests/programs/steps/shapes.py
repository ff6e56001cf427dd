"""Views, copies, cats, pads and resampling."""

from ..draft import require


def _axis(d, a):
    return d.chance.randrange(a.rank)


def merge(d, a):
    require(a.rank > 1)
    first = d.chance.randrange(a.rank - 1)
    return d.let(f"{a}.flatten({d.pick(2, 2, first, f'{first}, {first + 1}')})")


def split(d, a):
    axis, factor = d.pick(a.rank - 1, _axis(d, a)), d.pick(1, 2, 2, 4, d.usual_extent)
    parts = d.pick(f"{factor}, -1", f"-1, {factor}")
    if d.sometimes(0.5):
        return d.let(f"{a}.unflatten({axis}, ({parts}))")
    sizes = [parts if each == axis else f"{a}.shape[{each}]" for each in range(a.rank)]
    return d.let(f"{a}.{d.pick('view', 'reshape')}({', '.join(sizes)})")


def regroup(d, a):
    """The same elements in the same order, under another variable's shape or its own extents in another order."""
    shuffled = ", ".join(f"{a}.shape[{axis}]" for axis in d.chance.sample(range(a.rank), a.rank))
    return d.let(f"{a}.reshape({d.pick(shuffled, f'{d.pick(*d.variables)}.shape', f'{d.pick(*d.variables)}.shape')})")


def unit_axis(d, a):
    ones = [axis for axis in range(a.rank) if a.shape[axis] == 1 and a.is_fixed(axis)]
    if ones and d.sometimes(0.6):
        return d.let(f"{a}.squeeze({d.pick(*ones)})")
    return d.let(f"{a}.unsqueeze({d.chance.randint(0, a.rank)})")


def permute(d, a):
    order = tuple(d.chance.sample(range(a.rank), a.rank))
    moves = ("mT", "movedim(1, -1)", "movedim(-1, 1)", "transpose(1, 2)", "transpose(0, 1)", f"permute({order})")
    return d.let(f"{a}.{d.pick(*moves, 'flatten(2).transpose(1, 2)')}")


def copy(d, a):
    last = f"contiguous(memory_format=torch.channels_last{'_3d' * (a.rank == 5)})"
    return d.let(f"{a}.{d.pick('contiguous()', 'contiguous()', 'clone()', last, f'flip({_axis(d, a)})')}")


def part(d, a):
    axis = d.pick(1, _axis(d, a))
    index = f"[{':, ' * axis}{d.pick('1:', ':-1', '::2', ':1', '0', '-1')}]"
    return d.let(f"{a}{d.pick(index, index, f'.chunk(2, {axis})[-1]')}")


def cat(d, a):
    axis = d.pick(1, 1, 1, a.rank - 1, _axis(d, a))

    def others(variable):
        return [shape[:axis] + shape[axis + 1 :] for shape in variable.shapes]

    fitting = [b for b in d.variables if b.rank == a.rank and others(b) == others(a)]
    parts = [a, *(d.pick(*fitting) if d.sometimes(0.8) else d.input(a.shapes) for _ in range(d.pick(1, 1, 1, 2)))]
    d.chance.shuffle(parts)
    return d.let(f"torch.{d.pick(*['cat'] * 9, 'stack')}([{', '.join(map(str, parts))}], {axis})")


def pad(d, a):
    axes = max(1, d.pick(1, a.rank - 2, a.rank - 2, a.rank - 2, a.rank - 1))
    sides = tuple(d.pick(0, 0, 1, 1, 1, 1, 2, -1) for _ in range(2 * axes))
    how = d.pick(*[""] * 5, ", value=0.5", ", mode='reflect'", ", mode='replicate'")
    return d.let(f"F.pad({a}, {sides}{how})")


def upsample(d, a):
    require(3 <= a.rank <= 5)
    smooth, some = ("linear", "bilinear", "trilinear")[a.rank - 3], tuple(d.pick(1.0, 2.0) for _ in a.shape[2:])
    how = d.pick(*["2"] * 6, "2.0, mode='nearest-exact'", some, "1.5", "3", f"2, mode='{smooth}'")
    others = (f"{a}.repeat_interleave(2, -1)", f"F.interpolate({a}, size=[2 * n for n in {a}.shape[2:]])")
    return d.let(d.pick(*[f"F.interpolate({a}, scale_factor={how})"] * 8, *others))


def skip_connection(d, a):
    """As in a U-Net's decoder."""
    large = upsample(d, a)
    parts = [large, d.input(large.shapes)]
    d.chance.shuffle(parts)
    return d.let(f"torch.cat([{parts[0]}, {parts[1]}], 1)")


def pool(d, a):
    require(a.rank == 4)
    return d.let(d.pick(f"F.avg_pool2d({a}, 2)", f"F.max_pool2d({a}, 2)", f"F.pixel_shuffle({a}, 2)"))


VIEWS = {merge: 4, split: 4, regroup: 3, unit_axis: 3, permute: 5, copy: 1.5, part: 1.5}
RESIZES = {cat: 5, pad: 2, upsample: 1, pool: 1}
