"""Gradients of the ops. Backward passes are built from the ops themselves, so they can be differentiated in turn."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..epilogue import IDENTITY
from ..epilogue.text import decode_epilogue, encode_epilogue
from ..problems.gradients import Formula, formulas, needs_preactivation, with_rank
from ..runtime.binding import dtype_name
from .arguments import ConvOptions, applied_epilogue
from .library import FORWARD, INPUT_GRADIENT, LIBRARY, POINTWISE, SUM_TO, WEIGHT_GRADIENT, wants_channels_last


class _Variable(NamedTuple):
    """What the gradient of a tensor needs to know of it, when the tensor itself need not be saved."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class _Evaluator:
    """Evaluates formulas over `sources`, each once, and sums them to their variables' shapes."""

    def __init__(self, sources: Sequence[Any], shape: Sequence[int], channels_last: bool) -> None:
        self._sources = sources
        self._shape = tuple(shape)
        self._channels_last = channels_last
        self._evaluated: dict[tuple[Formula, str], Tensor] = {}

    def gradient(self, formula: Formula | None, variable: _Variable) -> Tensor | None:
        if formula is None:
            return None
        inputs = [self._sources[position] for position in formula.sources]
        dtype = formula.dtype(dtype_name(inputs[0].dtype), dtype_name(variable.dtype), self._broadcasts(variable))
        if dtype is None:
            return self.sum(inputs[0], variable)
        if (formula, dtype) not in self._evaluated:
            self._evaluated[formula, dtype] = POINTWISE(
                inputs, encode_epilogue((formula.expr,)), self._shape, getattr(torch, dtype), self._channels_last
            )
        return self.sum(self._evaluated[formula, dtype], variable)

    def sum(self, terms: Tensor, variable: _Variable) -> Tensor:
        if self._broadcasts(variable):
            terms = SUM_TO(terms, with_rank(variable.shape, terms.dim()), variable.dtype, self._channels_last)
        return terms if terms.dim() == len(variable.shape) else terms.view(variable.shape)

    def _broadcasts(self, variable: _Variable) -> bool:
        return with_rank(variable.shape, len(self._shape)) != self._shape


class Call(NamedTuple):
    """A forward call without its tensors."""

    run: Callable[..., list[Tensor]]  # has the signature of `launching.forward`, and records no gradient
    activation: str | None
    epilogue: str | None
    keep_preactivation: bool
    options: ConvOptions


class _Fused(torch.autograd.Function):
    """A kept pre-activation is one of its results, so that a second derivative flows back through it."""

    @staticmethod
    def forward(
        ctx: Any,
        call: Call,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        *operands: Tensor,
    ) -> tuple[Tensor, ...]:
        _, for_input, for_weight, for_bias, for_residual, *for_operands = ctx.needs_input_grad
        wanted = (for_input or for_weight or for_bias or for_residual, *for_operands)
        epilogue = applied_epilogue(call.activation, call.epilogue)
        keep = call.keep_preactivation or needs_preactivation(epilogue, wanted)
        results = call.run(input, weight, bias, residual, operands, call.activation, call.epilogue, keep, call.options)

        ctx.epilogue, ctx.options, ctx.wanted = epilogue + IDENTITY * keep, call.options, wanted
        ctx.variables = [
            None if tensor is None else _Variable(tuple(tensor.shape), tensor.dtype)
            for tensor in (results[0], input, weight, bias, residual, *operands)
        ]
        every = formulas(ctx.epilogue, len(operands), (True,) * len(results))
        read = {source for formula, want in zip(every, wanted) if formula and want for source in formula.sources}
        ctx.save_for_backward(
            input if for_weight else None,
            weight if for_input else None,
            *(each if source in read else None for source, each in enumerate((*results, *operands), len(results))),
        )
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        input, weight, *saved = ctx.saved_tensors
        result, input_type, weight_type, bias, residual, *operands = ctx.variables
        options = ctx.options
        evaluator = _Evaluator((*gradients, *saved), result.shape, wants_channels_last(options))
        every = formulas(ctx.epilogue, len(operands), tuple(gradient is not None for gradient in gradients))
        of_product, *of_operands = (
            evaluator.gradient(formula, variable) if want else None
            for formula, variable, want in zip(every, (result, *operands), ctx.wanted)
        )

        of_input = of_weight = of_bias = of_residual = None
        if of_product is not None:
            _, for_input, for_weight, for_bias, for_residual, *_ = ctx.needs_input_grad
            if for_input:
                of_input = INPUT_GRADIENT[bool(options)](of_product, weight, input_type.shape, *options)
            if for_weight:
                of_weight = WEIGHT_GRADIENT[bool(options)](of_product, input, weight_type.shape, *options)
            if for_bias:
                spatial = (1,) * (len(weight_type.shape) - 2)
                of_bias = evaluator.sum(of_product, _Variable(bias.shape + spatial, bias.dtype)).view(bias.shape)
            if for_residual:
                of_residual = evaluator.sum(of_product, residual)
        return None, of_input, of_weight, of_bias, of_residual, *of_operands


def differentiable(
    call: Call, input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, operands: Sequence[Tensor]
) -> list[Tensor]:
    results = _Fused.apply(call, input, weight, bias, residual, *operands)
    count = 1 if call.epilogue is None else len(decode_epilogue(call.epilogue))
    return list(results[: count + call.keep_preactivation])


def _below_autograd(*arguments: Any) -> list[Tensor]:
    *fused, options = arguments
    with torch._C._AutoDispatchBelowAutograd():
        return FORWARD[bool(options)](*fused, *options)


def _forward_kernel(*arguments: Any) -> list[Tensor]:
    tensors, (activation, epilogue, keep), options = arguments[:5], arguments[5:8], arguments[8:]
    # Under forward-mode differentiation, the Function is what refuses a tangent that would otherwise be dropped.
    if (torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)) or forward_ad._current_level >= 0:
        return differentiable(Call(_below_autograd, activation, epilogue, keep, options), *tensors)
    return _below_autograd(*arguments[:8], options)


# Second derivatives. The product and its two gradients are one trilinear form, so each gives the others' gradients.


def _save_factors(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options = inputs[3:]


def _product_backward(of_input: bool, ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
    gradient, factor = ctx.saved_tensors
    options = ctx.options
    for_gradient, for_factor = ctx.needs_input_grad[:2]
    input, weight = (outer, factor) if of_input else (factor, outer)
    sibling = (WEIGHT_GRADIENT if of_input else INPUT_GRADIENT)[bool(options)]
    return (
        FORWARD[bool(options)](input, weight, None, None, [], None, None, False, *options)[0] if for_gradient else None,
        sibling(gradient, outer, factor.shape, *options) if for_factor else None,
        *(None,) * (1 + len(options)),
    )


def _save_pointwise(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    tensors, ctx.expression, _, _, ctx.channels_last = inputs
    ctx.save_for_backward(*tensors, output)


def _pointwise_backward(ctx: Any, outer: Tensor) -> tuple[Any, ...]:
    *inputs, result = ctx.saved_tensors
    evaluator = _Evaluator((outer, result, *inputs), outer.shape, ctx.channels_last)
    _, *every = formulas(decode_epilogue(ctx.expression), len(inputs), (True,))
    gradients = [
        evaluator.gradient(formula, _Variable(tuple(tensor.shape), tensor.dtype)) if want else None
        for formula, tensor, want in zip(every, inputs, ctx.needs_input_grad[0])
    ]
    return gradients, None, None, None, None


def _save_source(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.source = _Variable(tuple(inputs[0].shape), inputs[0].dtype)


def _sum_backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
    return outer.to(ctx.source.dtype).expand(ctx.source.shape), None, None, None


_register = partial(torch.library.register_autograd, lib=LIBRARY)
for _forward, _of_input, _of_weight in zip(FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT):
    # Not `register_autograd`, which cannot ask the forward pass for one more result.
    LIBRARY.impl(_forward, _forward_kernel, "Autograd")
    _register(_of_input, partial(_product_backward, True), setup_context=_save_factors)
    _register(_of_weight, partial(_product_backward, False), setup_context=_save_factors)
_register(POINTWISE, _pointwise_backward, setup_context=_save_pointwise)
_register(SUM_TO, _sum_backward, setup_context=_save_source)
