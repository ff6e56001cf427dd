"""Problems: what a user asks for, as frozen data with no tensors in it.

Constructors accept what torch accepts (a scalar for a per-axis value, "same", a torch dtype) and keep one canonical
form. A ValueError's message starts with the field at fault.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from math import prod
from typing import Any, NamedTuple, Self

from ..epilogue import ACCUMULATOR, ACTIVATIONS, Expr, operand
from ..epilogue.results import Result, Results, operands_read, reads_gate, trees_of
from ..layouts.arithmetic import ceil_div
from ..layouts.im2col import Axis
from ..stored import stored
from .tensor_type import DTYPE_BYTES, TensorType

MEMORY_FORMATS = ("channels_last", "contiguous")
_UNFUSED: dict[str, Any] = {"bias": False, "residual": False, "activation": None, "epilogue": None, "operands": ()}
MAX_STATISTICS = 4


class Fusion(NamedTuple):
    """The whole epilogue, over the bare accumulator. Its operands are the bias, the residual, then the user's."""

    results: Results
    operands: tuple[TensorType, ...]


def _integers(field: str, values: Any, minimum: int) -> tuple[int, ...]:
    is_list = isinstance(values, Sequence) and not isinstance(values, str)
    if not is_list or not all(isinstance(value, int) and not isinstance(value, bool) for value in values):
        raise ValueError(f"{field} must be whole numbers, not {values!r}")
    if any(value < minimum for value in values):
        raise ValueError(f"{field} must be at least {minimum}, not {list(values)}")
    return tuple(values)


def _spread(field: str, value: Any, axes: int) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, Sequence) and not isinstance(value, str) else (value,)
    if len(values) not in (1, axes):
        raise ValueError(f"{field} must have one value, or one for each of {axes} spatial axes, not {value!r}")
    return values * (axes // len(values))


def _name(field: str, value: Any, names: Sequence[str]) -> str:
    name = str(value).strip().lower().removeprefix("torch.")
    if name not in names:
        raise ValueError(f"{field} must be one of {', '.join(names)}, not {value!r}")
    return name


def _with_named_types(result: Result) -> Result:
    dtype, finished = (
        _name(field, getattr(result, field), tuple(DTYPE_BYTES)) for field in ("dtype", "finished_dtype")
    )
    return replace(result, dtype=dtype, finished_dtype=finished)


@dataclass(frozen=True)
class _FusedProblem:
    """What convolution and linear share: two shapes, and what is fused after the product."""

    input: tuple[int, ...]
    weight: tuple[int, ...]
    _: KW_ONLY
    dtype: str = "bfloat16"
    bias: bool = False
    residual: bool | tuple[int, ...] = False  # True for the result's shape, or a shape that broadcasts to it
    activation: str | None = None
    epilogue: tuple[Expr | Result, ...] | None = None  # over op(input, weight) + bias, and `operands`
    operands: tuple[TensorType, ...] = ()

    @property
    def product(self) -> tuple[int, ...]:
        """The shape of op(input, weight)."""
        raise NotImplementedError

    @property
    def channel_axis(self) -> int:
        raise NotImplementedError

    @property
    def gated(self) -> bool:
        return reads_gate(self.epilogue or ())

    @property
    def is_fed(self) -> bool:
        """Whether work is fused in front of the product: a prologue, or a concatenation of two tensors."""
        return False

    @property
    def output(self) -> tuple[int, ...]:
        """The shape of a result: the product's, with half the channels if the others are their gates."""
        if self.epilogue is None or not self.gated:
            return self.product
        return tuple(size // 2 if axis == self.channel_axis else size for axis, size in enumerate(self.product))

    @property
    def bias_shape(self) -> tuple[int, ...]:
        """The bias as it broadcasts against the result."""
        raise NotImplementedError

    @property
    def macs(self) -> int:
        """Useful multiply-adds."""
        raise NotImplementedError

    def type_of(self, result: Result) -> TensorType:
        if not result.is_statistic:
            return TensorType(self.output, result.dtype)
        samples = self.input[0] if result.over == "pixels" else 1
        return TensorType((samples, self.output[self.channel_axis]), result.finished_dtype)

    def bare(self) -> Self:
        return replace(self, **_UNFUSED)

    def preactivation(self) -> Expr:
        """What the activation or the user's epilogue is applied to."""
        total = ACCUMULATOR
        for position in range(self.bias + (self.residual is not False)):
            total += operand(position)
        return total

    def fusion(self) -> Fusion:
        shapes = [self.bias_shape] if self.bias else []
        if self.residual is not False:
            shapes.append(self.output if self.residual is True else self.residual)
        tensors = (*(TensorType(shape, self.dtype) for shape in shapes), *self.operands)
        y = self.preactivation()
        if self.epilogue is None:
            return Fusion((Result(ACTIVATIONS[self.activation](y) if self.activation else y, self.dtype),), tensors)
        renamed = {operand(position): operand(len(shapes) + position) for position in range(len(self.operands))}
        results = (Result.of(each, self.dtype) for each in self.epilogue)
        return Fusion(tuple(result.substitute({ACCUMULATOR: y, **renamed}) for result in results), tensors)

    def _set(self, **values: Any) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def _settle_fusion(self) -> None:
        self._set(dtype=_name("dtype", self.dtype, tuple(DTYPE_BYTES)), operands=tuple(self.operands))
        if not isinstance(self.bias, bool):
            raise ValueError(f"bias must be true or false, not {self.bias!r}")
        if self.activation is not None:
            self._set(activation=_name("activation", self.activation, tuple(ACTIVATIONS)))
        if self.epilogue is not None:
            self._settle_epilogue(tuple(Result.of(each, self.dtype) for each in self.epilogue))
        elif self.operands:
            raise ValueError("operands need an epilogue that uses them")
        if not isinstance(self.residual, bool):
            shape = _integers("residual", self.residual, 0)
            self._check_broadcast("residual", shape)
            self._set(residual=shape == self.output or shape)
        for tensor in self.operands:
            self._check_broadcast("operands", tensor.shape)

    def _settle_epilogue(self, epilogue: Results) -> None:
        if self.activation or self.residual is not False:
            raise ValueError("epilogue cannot be combined with activation or residual; write them into it")
        stored = [each for each in epilogue if not each.is_statistic]
        if len(stored) > 2 or not epilogue:
            raise ValueError(f"epilogue must give one or two results, not {len(stored)}")
        highest = max(operands_read(trees_of(epilogue)), default=-1)
        if highest >= len(self.operands):
            raise ValueError(f"epilogue reads operand {highest}, but there are only {len(self.operands)}")
        epilogue = tuple(map(_with_named_types, epilogue))
        self._set(epilogue=tuple(result.shortest(self.dtype) for result in epilogue))
        if self.gated and (self.bias or not self._has_halves() or self.product[self.channel_axis] % 2):
            raise ValueError(
                "epilogue may read a gate only in a layer with an even number of features, and with no groups, "
                "transposition or bias (pass the bias's halves as operands)"
            )

        if any(each.over for each in epilogue):
            self._check_reductions(epilogue)

    def _check_reductions(self, epilogue: Results) -> None:
        statistics = [each for each in epilogue if each.is_statistic]
        stored = epilogue[: len(epilogue) - len(statistics)]
        read = [self.operands[at].shape for at in operands_read(each.finish for each in statistics if each.finish)]
        rules = {
            "must have a batch axis, and no gate, to be reduced": len(self.input) > 1 and not self.gated,
            "must give its plain results, then at most one over channels, then those over batch or pixels": not (
                any(each.is_statistic for each in stored) or any(each.over for each in stored[:-1])
            ),
            "must reduce all its statistics alike": len({(each.over, each.group) for each in statistics}) <= 1,
            f"may reduce at most {MAX_STATISTICS} expressions": len({each.expression for each in statistics})
            <= MAX_STATISTICS,
            "must have groups that divide the channels": all(
                self.product[self.channel_axis] % each.group == 0 for each in epilogue
            ),
            "must finish a statistic with operands that vary only as it does": all(
                self._varies_by_channel(shape, statistics[0].over == "pixels") for shape in read
            ),
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(f"epilogue {rule}")

    def _varies_by_channel(self, shape: tuple[int, ...], or_sample: bool) -> bool:
        axes = enumerate(shape, len(self.input) - len(shape))
        return all(extent == 1 or axis == self.channel_axis or (or_sample and axis == 0) for axis, extent in axes)

    def _has_halves(self) -> bool:
        """Whether the weight can be halved into features and gates, which needs the features on its first axis."""
        raise NotImplementedError

    def _check_broadcast(self, field: str, shape: tuple[int, ...]) -> None:
        output = self.output
        if len(shape) > len(output) or any(have not in (1, want) for have, want in zip(shape[::-1], output[::-1])):
            raise ValueError(f"{field} of shape {list(shape)} does not broadcast to the result's {list(output)}")


@stored("linear", added=("transposed",))
@dataclass(frozen=True)
class LinearProblem(_FusedProblem):
    """`input` is (*, in_features) and `weight` is (out_features, in_features), or the reverse if `transposed`."""

    _: KW_ONLY
    transposed: bool = False

    def __post_init__(self) -> None:
        self._set(input=_integers("input", self.input, 0), weight=_integers("weight", self.weight, 0))
        if len(self.weight) != 2:
            raise ValueError(f"weight must have 2 dimensions, not shape {list(self.weight)}")
        if not isinstance(self.transposed, bool):
            raise ValueError(f"transposed must be true or false, not {self.transposed!r}")
        features = self.weight[not self.transposed]
        if self.input[-1:] != (features,):
            raise ValueError(f"input of shape {list(self.input)} must end in the weight's {features} features")
        self._settle_fusion()

    @property
    def product(self) -> tuple[int, ...]:
        return (*self.input[:-1], self.weight[self.transposed])

    @property
    def channel_axis(self) -> int:
        return len(self.input) - 1

    @property
    def bias_shape(self) -> tuple[int, ...]:
        return self.product[-1:]

    @property
    def macs(self) -> int:
        return prod(self.input) * self.product[-1]

    @property
    def channels_last(self) -> bool:
        return False

    def _has_halves(self) -> bool:
        return not self.transposed


@stored("conv", added=("prologue", "prologue_operands", "cat_at", "cat_scales"))
@dataclass(frozen=True)
class ConvProblem(_FusedProblem):
    """Shapes are in torch's order and include the batch. `memory_format` is the result's."""

    stride: Any = 1  # becomes one int per axis
    padding: Any = 0  # becomes one (before, after) pair per axis
    dilation: Any = 1
    groups: int = 1
    transposed: bool = False
    output_padding: Any = 0
    memory_format: str = "channels_last"
    _: KW_ONLY
    prologue: Expr | None = None  # applied to the input (as ACCUMULATOR) and rounded to `dtype`; padding stays zero
    prologue_operands: tuple[TensorType, ...] = ()  # float32, each (1 or the batch, channels)
    cat_at: int = 0  # if not 0, the input comes as two tensors, and the first has this many of its channels
    cat_scales: tuple[tuple[int, ...], ...] = ()  # for each tensor and axis, 2 where its pixels are repeated, else 1

    def __post_init__(self) -> None:
        self._set(input=_integers("input", self.input, 0), weight=_integers("weight", self.weight, 0))
        if not 3 <= len(self.input) <= 5:
            raise ValueError(f"input must be (batch, channels, 1 to 3 spatial axes), not shape {list(self.input)}")
        if len(self.weight) != len(self.input):
            raise ValueError(f"weight must have {len(self.input)} dimensions, not shape {list(self.weight)}")
        for field, minimum in (("stride", 1), ("dilation", 1), ("output_padding", 0)):
            self._set(**{field: _integers(field, _spread(field, getattr(self, field), self.rank), minimum)})
        self._set(padding=self._padding_pairs())
        self._set(memory_format=_name("memory_format", self.memory_format, MEMORY_FORMATS))
        self._check_channels()
        self._check_extents()
        self._settle_fusion()
        self._settle_feed()

    @property
    def is_fed(self) -> bool:
        return self.prologue is not None or self.cat_at > 0

    @property
    def input_parts(self) -> tuple[tuple[int, ...], ...]:
        """The shapes of the one or two tensors that hold the input."""
        batch, channels, *extents = self.input
        counts = (self.cat_at, channels - self.cat_at) if self.cat_at else (channels,)
        return tuple((batch, count, *map(ceil_div, extents, scales)) for count, scales in zip(counts, self.part_scales))

    @property
    def part_scales(self) -> tuple[tuple[int, ...], ...]:
        """For each tensor that holds the input, the factors by which nearest upsampling enlarges it."""
        return self.cat_scales or ((1,) * self.rank,) * (1 + bool(self.cat_at))

    def bare(self) -> Self:
        return replace(self, **_UNFUSED, prologue=None, prologue_operands=(), cat_at=0, cat_scales=())

    @property
    def rank(self) -> int:
        """The number of spatial axes."""
        return len(self.input) - 2

    @property
    def channel_axis(self) -> int:
        return 1

    @property
    def product(self) -> tuple[int, ...]:
        if self.transposed:
            return (self.input[0], self.weight[1] * self.groups, *(axis.extent for axis in self.axes))
        return (self.input[0], self.weight[0], *(axis.outputs for axis in self.axes))

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The spatial axes in torch's order. A transposed convolution has those of the convolution that it undoes."""
        axes = []
        per_axis = zip(self.input[2:], self.weight[2:], self.stride, self.dilation, self.padding, self.output_padding)
        for given, taps, stride, dilation, (before, after), extra in per_axis:
            overhang = (taps - 1) * dilation + 1 - before - after
            if self.transposed:
                axes.append(Axis((given - 1) * stride + overhang + extra, given, taps, stride, dilation, before))
            else:
                axes.append(Axis(given, (given - overhang) // stride + 1, taps, stride, dilation, before))
        return tuple(axes)

    @property
    def bias_shape(self) -> tuple[int, ...]:
        return (self.product[1],) + (1,) * self.rank

    @property
    def macs(self) -> int:
        return self.input[0] * prod(axis.outputs for axis in self.axes) * prod(self.weight)

    @property
    def channels_last(self) -> bool:
        return self.memory_format == "channels_last"

    def _has_halves(self) -> bool:
        return self.groups == 1 and not self.transposed

    def _settle_feed(self) -> None:
        self._set(prologue_operands=tuple(self.prologue_operands))
        batch, channels = self.input[:2]
        if _integers("cat_at", (self.cat_at,), 0)[0] >= max(channels, 1):
            raise ValueError(f"cat_at must be below the input's {channels} channels, not {self.cat_at}")
        self._set(cat_scales=self._checked_scales())
        for tensor in self.prologue_operands:
            if tensor.dtype != "float32" or tensor.shape not in ((1, channels), (batch, channels)):
                raise ValueError(f"prologue_operands must be float32, (1 or {batch}, {channels}), not {tensor}")
        if self.prologue is None:
            if self.prologue_operands:
                raise ValueError("prologue_operands need a prologue that uses them")
            return
        known = {ACCUMULATOR, *map(operand, range(len(self.prologue_operands)))}
        if not isinstance(self.prologue, Expr) or any(
            not node.args and node.op != "constant" and node not in known for node in self.prologue.nodes()
        ):
            raise ValueError(
                f"prologue must be one expression of y and its {len(known) - 1} operands, not {self.prologue!r}"
            )

    def _checked_scales(self) -> tuple[tuple[int, ...], ...]:
        given = self.cat_scales
        if given in ((), []):
            return ()
        if not self.cat_at:
            raise ValueError("cat_scales needs cat_at, which says where the second tensor starts")
        parts = given if isinstance(given, list | tuple) else ()
        scales = tuple(_integers("cat_scales", _spread("cat_scales", each, self.rank), 1) for each in parts)
        if sorted(map(max, scales)) != [1, 2]:
            raise ValueError(f"cat_scales must give two tensors scales of 1 or 2, and enlarge only one, not {given!r}")
        return scales

    def _padding_pairs(self) -> tuple[tuple[int, ...], ...]:
        if not isinstance(self.padding, str):
            per_axis = _spread("padding", self.padding, self.rank)
            sides = [side if isinstance(side, Sequence) else (side, side) for side in per_axis]
            if any(len(pair) != 2 for pair in sides):
                raise ValueError(f"padding must be a number or a (before, after) pair per axis, not {self.padding!r}")
            return tuple(_integers("padding", pair, 0) for pair in sides)
        if self.transposed:
            raise ValueError(f"padding of a transposed convolution must be numbers, not {self.padding!r}")
        if _name("padding", self.padding, ("same", "valid")) == "valid":
            return ((0, 0),) * self.rank
        if set(self.stride) != {1}:
            raise ValueError(f"padding 'same' needs a stride of 1, not {list(self.stride)}")
        totals = [(taps - 1) * dilation for taps, dilation in zip(self.weight[2:], self.dilation)]
        return tuple((total // 2, total - total // 2) for total in totals)

    def _check_channels(self) -> None:
        _integers("groups", (self.groups,), 1)
        if self.weight[0] % self.groups or self.weight[0] < self.groups:
            raise ValueError(f"weight of shape {list(self.weight)} does not divide into {self.groups} groups")
        expected = self.weight[0] if self.transposed else self.weight[1] * self.groups
        if self.input[1] != expected:
            raise ValueError(
                f"input has {self.input[1]} channels, but a weight of shape {list(self.weight)} "
                f"with groups={self.groups} expects {expected}"
            )

    def _check_extents(self) -> None:
        if 0 in self.weight[2:]:
            raise ValueError(f"weight must have at least one tap on every axis, not shape {list(self.weight)}")
        if 0 in self.input[2:] and 0 not in self.input[:2]:
            raise ValueError(f"input may be empty in its batch or channels only, not shape {list(self.input)}")
        limits = [max(pair) if self.transposed else 1 for pair in zip(self.stride, self.dilation)]
        if any(extra >= limit for extra, limit in zip(self.output_padding, limits)):
            raise ValueError(
                "output_padding must be smaller than the stride or the dilation of a transposed convolution, "
                f"not {list(self.output_padding)}"
            )
        if min(self.product[2:]) < 1:
            raise ValueError(
                f"input of shape {list(self.input)} leaves no output under a filter of {list(self.weight[2:])} "
                f"with padding {[list(pair) for pair in self.padding]} and dilation {list(self.dilation)}"
            )


Problem = ConvProblem | LinearProblem
