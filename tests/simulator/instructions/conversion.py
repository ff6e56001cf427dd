"""cvt."""

import numpy as np

from ..decoding import instruction, lanewise
from ..values import BITS, FLOAT_TO_HALF, INTEGERS, SIGNED, UNSIGNED, reader, round_to_tf32, writer
from .floating import finishing, rounded
from .integer import integer_conversion

_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@instruction("cvt", modifiers="rn rna rz rm rp rni rzi rmi rpi ftz sat relu")
def _convert(ins):
    result, source = ins.types
    if result in INTEGERS:
        return (integer_conversion if source in INTEGERS else _float_to_integer)(ins, result, source)
    mode = ins.has("rz", "rm", "rp")
    if mode and result != "f32":
        raise ins.unsupported("directed rounding is simulated for f32 only")
    if result == "tf32":
        ties_away = ins.has("rna")
        return lanewise(ins, lambda bits: round_to_tf32(bits, ties_away), ["b32"], "b32")
    if result.endswith("x2"):
        return _pack_pair(ins, result, source)
    dtype = np.float64 if result == "f64" else np.float32
    if source in INTEGERS:
        held = f"b{ins.bits(ins.source(1, source))}"
        read = (SIGNED if source[0] == "s" else UNSIGNED)[BITS[source]]
        return lanewise(ins, lambda a: rounded(a.astype(read).astype(np.longdouble), dtype, mode), [held], result)
    whole = _TO_WHOLE.get(ins.has(*_TO_WHOLE))
    function = whole or (lambda a: a if a.dtype == dtype else rounded(a, dtype, mode))
    return lanewise(ins, finishing(ins, function, result), [source], result)


def _pack_pair(ins, result, source):
    d, high, low = ins.target(), ins.source(1, source), ins.source(2, source)
    read, write = reader(source), writer("b32")
    finish, narrow = finishing(ins, lambda pairs: pairs, result), FLOAT_TO_HALF[result.removesuffix("x2")]

    def step(r, path):
        first, second = read(r[low]), read(r[high])
        pairs = np.empty(2 * max(len(first), len(second)), np.float32)
        pairs[0::2], pairs[1::2] = first, second
        r[d] = write(narrow(finish(pairs)).view(np.uint32))

    return step


def _float_to_integer(ins, result, source):
    """Saturates, and turns NaN into zero."""
    whole, dtype = _TO_WHOLE[ins.has(*_TO_WHOLE)], (SIGNED if result[0] == "s" else UNSIGNED)[BITS[result]]
    limits, width = np.iinfo(dtype), ins.bits(ins.target())

    def convert(a):
        a = whole(np.nan_to_num(a.astype(np.float64)))
        exact = np.where(a >= float(limits.max), dtype.type(limits.max), np.maximum(a, limits.min).astype(dtype))
        return exact.astype(UNSIGNED[width])

    return lanewise(ins, convert, [source], f"b{width}")
