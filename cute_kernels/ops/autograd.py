"""Gradients of the ops. Backward passes are built from the ops themselves, so they can be differentiated in turn."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..epilogue import IDENTITY, scalar_count
from ..epilogue.results import expressions_of, has_gradient
from ..epilogue.text import decode_epilogue, encode_epilogue
from ..errors import KernelNotFound, UnsupportedProblem
from ..problems import Problem
from ..problems.gradients import Formula, formulas, need_no_gradient, needs_preactivation, with_rank
from ..problems.tasks import Forward
from ..runtime.binding import dtype_name
from .arguments import applied_epilogue, forward_problem, problem_of, tensor_type
from .call import Call, options_of, split_scalars
from .library import FORWARD, INPUT_GRADIENT, LIBRARY, POINTWISE, SUM_TO, WEIGHT_GRADIENT


class _Variable(NamedTuple):
    """What the gradient of a tensor needs to know of it, when the tensor itself need not be saved."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class _Evaluator:
    """Evaluates formulas over `sources`, each once, and sums them to their variables' shapes."""

    def __init__(
        self, sources: Sequence[Any], scalars: Sequence[Tensor], shape: Sequence[int], channels_last: bool
    ) -> None:
        self._sources, self._scalars = sources, scalars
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
            inputs += self._scalars[: scalar_count((formula.expr,))]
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


Run = Callable[[Call], list[Tensor]]  # records no gradient


class _Fused(torch.autograd.Function):
    """A kept pre-activation is one of its results, so that a second derivative flows back through it."""

    @staticmethod
    def forward(ctx: Any, call: Call, run: Run, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        """`tensors` are the call's, spread out for autograd to see."""
        input, weight, bias, residual, *_ = call.tensors
        operands, scalars = split_scalars(call.operands, call.epilogue)
        _, _, for_input, for_weight, for_bias, for_residual, *for_operands = ctx.needs_input_grad
        wanted = (for_input or for_weight or for_bias or for_residual, *for_operands[: len(operands)])
        epilogue = applied_epilogue(call.activation, call.epilogue)
        ctx.has_gradient = call.epilogue is None or has_gradient(decode_epilogue(call.epilogue))
        if not ctx.has_gradient:
            return tuple(run(call))
        keep = call.keep_preactivation or needs_preactivation(epilogue, wanted)
        try:
            results = run(call._replace(keep_preactivation=keep))
        except KernelNotFound as error:
            raise _for_training(error, forward_problem(call)) from None

        ctx.epilogue, ctx.options, ctx.wanted = epilogue + IDENTITY * keep, call.options, wanted
        ctx.fused = call.activation, call.epilogue
        ctx.variables = [_Variable(tuple(results[0].shape), input.dtype)] + [
            None if tensor is None else _Variable(tuple(tensor.shape), tensor.dtype)
            for tensor in (input, weight, bias, residual, *operands)
        ]
        every = formulas(ctx.epilogue, len(operands), (True,) * len(results))
        read = {source for formula, want in zip(every, wanted) if formula and want for source in formula.sources}
        ctx.save_for_backward(
            input if for_weight else None,
            weight if for_input else None,
            *(each if source in read else None for source, each in enumerate((*results, *operands), len(results))),
            *scalars,
        )
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[results[position] for position in need_no_gradient(epilogue, wanted)])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if not ctx.has_gradient:
            raise UnsupportedProblem("this layer was fused with a gate or a norm for inference, and has no gradient")
        try:
            return _Fused._gradients(ctx, gradients)
        except KernelNotFound as error:
            raise _for_training(error, _saved_problem(ctx)) from None

    @staticmethod
    def _gradients(ctx: Any, gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        input, weight, *saved = ctx.saved_tensors
        product, input_type, weight_type, bias, residual, *operands = ctx.variables
        options, scalars = ctx.options, saved[len(gradients) + len(operands) :]
        evaluator = _Evaluator((*gradients, *saved), scalars, product.shape, options.channels_last)
        every = formulas(ctx.epilogue, len(operands), tuple(gradient is not None for gradient in gradients))
        of_product, *of_operands = (
            evaluator.gradient(formula, variable) if want else None
            for formula, variable, want in zip(every, (product, *operands), ctx.wanted)
        )

        of_input = of_weight = of_bias = of_residual = None
        if of_product is not None:
            _, _, for_input, for_weight, for_bias, for_residual, *_ = ctx.needs_input_grad
            if for_input:
                of_input = INPUT_GRADIENT.of(options)(of_product, weight, input_type.shape, *options)
            if for_weight:
                of_weight = WEIGHT_GRADIENT.of(options)(of_product, input, weight_type.shape, *options)
            if for_bias:
                spatial = (1,) * (len(weight_type.shape) - 2)
                of_bias = evaluator.sum(of_product, _Variable(bias.shape + spatial, bias.dtype)).view(bias.shape)
            if for_residual:
                of_residual = evaluator.sum(of_product, residual)
        return None, None, of_input, of_weight, of_bias, of_residual, *of_operands, *(None,) * len(scalars)


def _for_training(error: KernelNotFound, problem: Problem) -> KernelNotFound:
    """A command for the one task that missed would only lead to the next miss."""
    return error.miss.error(Forward(problem), training=True)


def _saved_problem(ctx: Any) -> Problem:
    (_, input, weight, bias, residual, *operands), (activation, epilogue) = ctx.variables, ctx.fused
    return problem_of(
        input.shape,
        weight.shape,
        input.dtype,
        ctx.options,
        bias=bias is not None,
        residual=residual is not None and residual.shape,
        activation=activation,
        epilogue=epilogue and decode_epilogue(epilogue),
        operands=tuple(map(tensor_type, operands)),
    )


def differentiable(call: Call, run: Run) -> list[Tensor]:
    results = _Fused.apply(call, run, *call.tensors)
    count = 1 if call.epilogue is None else len(decode_epilogue(call.epilogue))
    return list(results[: count + call.keep_preactivation])


def _below_autograd(call: Call) -> list[Tensor]:
    with torch._C._AutoDispatchBelowAutograd():
        return FORWARD.of(call.options)(*call.op_arguments())


def _forward_kernel(*arguments: Any) -> list[Tensor]:
    call = Call.of_op(arguments)
    requires_grad = torch.is_grad_enabled() and torch._C._any_requires_grad(*call.tensors)
    # Under forward-mode differentiation, the Function is what refuses a tangent that would otherwise be dropped.
    if requires_grad or forward_ad._current_level >= 0:
        return differentiable(call, _below_autograd)
    return _below_autograd(call)


# Second derivatives. The product and its two gradients are one trilinear form, so each gives the others' gradients.


def _save_factors(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options = options_of(inputs[3:])


def _product_backward(of_input: bool, ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
    gradient, factor = ctx.saved_tensors
    options = ctx.options
    for_gradient, for_factor = ctx.needs_input_grad[:2]
    input, weight = (outer, factor) if of_input else (factor, outer)
    sibling = (WEIGHT_GRADIENT if of_input else INPUT_GRADIENT).of(options)
    bare = Call(input, weight, None, None, (), None, None, False, options)
    return (
        FORWARD.of(options)(*bare.op_arguments())[0] if for_gradient else None,
        sibling(gradient, outer, factor.shape, *options) if for_factor else None,
        *(None,) * (1 + len(options)),
    )


def _save_pointwise(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    tensors, ctx.expression, _, _, ctx.channels_last = inputs
    ctx.save_for_backward(*tensors, output)


def _pointwise_backward(ctx: Any, outer: Tensor) -> tuple[Any, ...]:
    *given, result = ctx.saved_tensors
    inputs, scalars = split_scalars(given, ctx.expression)
    evaluator = _Evaluator((outer, result, *inputs), scalars, outer.shape, ctx.channels_last)
    _, *every = formulas(expressions_of(decode_epilogue(ctx.expression)), len(inputs), (True,))
    gradients = [
        evaluator.gradient(formula, _Variable(tuple(tensor.shape), tensor.dtype)) if want else None
        for formula, tensor, want in zip(every, inputs, ctx.needs_input_grad[0])
    ]
    return gradients + [None] * len(scalars), None, None, None, None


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
