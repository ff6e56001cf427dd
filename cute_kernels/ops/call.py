"""`Call`: the arguments of one forward call, in the order that the registered ops take them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..epilogue.text import split_numbers


class LinearOptions(NamedTuple):
    transposed: bool = False  # the weight is (in, out)

    @property
    def channels_last(self) -> bool:
        return False


class ConvOptions(NamedTuple):
    stride: Sequence[int]
    padding: Sequence[int] | None  # before and after for each axis in turn; None for "same"
    dilation: Sequence[int]
    output_padding: Sequence[int]
    groups: int
    transposed: bool
    channels_last: bool  # the result's layout


Options = LinearOptions | ConvOptions


def options_of(arguments: Sequence[Any]) -> Options:
    """Builds options from an op's trailing arguments. Lists become tuples, so that options can be a cache key."""
    if len(arguments) <= len(LinearOptions._fields):
        return LinearOptions(*arguments)
    return ConvOptions._make([tuple(each) if isinstance(each, list) else each for each in arguments])


class Feed(NamedTuple):
    """Work fused in front of a convolution: a concatenation along the channels, a prologue, or both."""

    appended: Tensor | None  # more channels, after the input's. Where one of the two is half as long, it is upsampled
    prologue: str | None  # an epilogue's text, with one expression
    operands: Sequence[Tensor]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(self.operands) if self.appended is None else (self.appended, *self.operands)


class Call(NamedTuple):
    input: Tensor
    weight: Tensor
    bias: Tensor | None
    residual: Tensor | None
    operands: Sequence[Tensor]  # the epilogue's, then a 0-dim CPU tensor for each scalar not given in its text
    activation: str | None
    epilogue: str | None
    keep_preactivation: bool
    options: Options
    feed: Feed | None = None  # the `conv_fed` ops take its fields first

    @classmethod
    def of_op(cls, arguments: Sequence[Any]) -> "Call":
        """Builds a call from an op's arguments. AOTInductor passes None for an empty list of tensors."""
        input, weight, bias, residual, operands, activation, epilogue, keep, *options = arguments
        return cls(input, weight, bias, residual, operands or (), activation, epilogue, keep, options_of(options))

    @classmethod
    def of_fed_op(cls, arguments: Sequence[Any]) -> "Call":
        appended, prologue, operands, *rest = arguments
        return cls.of_op(rest)._replace(feed=Feed(appended, prologue, operands or ()))

    @property
    def tensors(self) -> tuple[Any, ...]:
        """With None for a bias or a residual that is not there."""
        return (self.input, self.weight, self.bias, self.residual, *self.operands)

    def op_arguments(self) -> tuple[Any, ...]:
        input, weight, bias, residual, operands, activation, epilogue, keep_preactivation, options, feed = self
        fused = (input, weight, bias, residual, list(operands), activation, epilogue, keep_preactivation, *options)
        return fused if feed is None else (feed.appended, feed.prologue, list(feed.operands), *fused)


def split_scalars(tensors: Sequence[Tensor], epilogue: str | None) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """An epilogue's operands, and the host scalars that follow them."""
    count = 0 if epilogue is None else split_numbers(epilogue)[1].count(None)
    return (tensors[:-count], tensors[-count:]) if count else (tensors, ())
