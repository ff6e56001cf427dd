"""Gradients of the ops. Backward passes are built from the ops themselves, so they can be differentiated in turn."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..epilogue import IDENTITY
from ..epilogue.results import expressions_of, has_gradient
from ..epilogue.text import decode_epilogue, encode_epilogue, split_numbers
from ..errors import KernelNotFound, UnsupportedProblem
from ..problems import Problem
from ..problems.gradients import Formula, formulas, need_no_gradient, needs_preactivation
from ..problems.tasks import Forward
from ..problems.tensor_type import with_rank
from ..runtime.binding import dtype_name
from ..torch_private import BelowAutograd, is_in_forward_mode
from . import launching
from .arguments import applied_epilogue, forward_problem, problem_of, tensor_type
from .call import Call, ConvOptions, options_of, split_scalars
from .library import (
    FED,
    FED_INTO,
    FED_UNCAPTURED,
    FORWARD,
    FORWARD_INTO,
    FORWARD_UNCAPTURED,
    INPUT_GRADIENT,
    LIBRARY,
    POINTWISE,
    POINTWISE_UNCAPTURED,
    SUM_TO,
    WEIGHT_GRADIENT,
    forward_op,
)
from .support import float32_refusal


class _Variable(NamedTuple):
    """The shape and type of a tensor: all that its gradient needs when the tensor itself is not saved."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class _Evaluator:
    """Evaluates formulas over `sources`, each once, and sums them to their variables' shapes."""

    def __init__(self, sources: Sequence[Any], text: str | None, shape: Sequence[int], channels_last: bool) -> None:
        """`text` is the epilogue being differentiated. Its host scalars come last in `sources`."""
        self._sources, self._scalars = split_scalars(sources, text)
        self._numbers = split_numbers(text)[1] if text else ()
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
            numbers, scalars = (self._numbers, self._scalars) if "scalar" in formula.expr.operations else ((), ())
            text, result = encode_epilogue((formula.expr,), numbers), (self._shape, getattr(torch, dtype))
            op = POINTWISE_UNCAPTURED if scalars else POINTWISE
            self._evaluated[formula, dtype] = op([*inputs, *scalars], text, *result, self._channels_last)
        return self.sum(self._evaluated[formula, dtype], variable)

    def sum(self, terms: Tensor, variable: _Variable) -> Tensor:
        if self._broadcasts(variable):
            terms = SUM_TO(terms, with_rank(variable.shape, terms.dim()), variable.dtype, self._channels_last)
        return terms if terms.dim() == len(variable.shape) else terms.view(variable.shape)

    def _broadcasts(self, variable: _Variable) -> bool:
        return with_rank(variable.shape, len(self._shape)) != self._shape


_HOST_SCALAR = "a 0-dim CPU tensor in an epilogue is passed by value, and has no gradient; move it to the GPU"

Run = Callable[[Call], list[Tensor]]  # records no gradient


class _Fused(torch.autograd.Function):
    """Autograd for a fused call. A kept pre-activation is returned too, so second derivatives flow through it."""

    @staticmethod
    def forward(ctx: Any, call: Call, run: Run, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        """`tensors` repeats the call's tensors, because autograd sees only direct arguments."""
        input, weight, bias, residual, *_ = call.tensors
        operands, scalars = split_scalars(call.operands, call.epilogue)
        _, _, for_input, for_weight, for_bias, for_residual, *for_operands = ctx.needs_input_grad
        wanted = (for_input or for_weight or for_bias or for_residual, *for_operands[: len(operands)])
        epilogue = applied_epilogue(call.activation, call.epilogue)
        keep = call.keep_preactivation or needs_preactivation(epilogue, wanted)
        try:
            results = run(call._replace(keep_preactivation=keep))
        except KernelNotFound as error:
            raise _for_training(error, forward_problem(call)) from None

        ctx.epilogue, ctx.options, ctx.wanted = epilogue + IDENTITY * keep, call.options, wanted
        ctx.activation, ctx.text, ctx.is_function = call.activation, call.epilogue, run is launching.forward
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
        if ctx.is_function and ctx.variables[0].dtype == torch.float32:  # the functions never fall back to torch
            reason = float32_refusal(isinstance(ctx.options, ConvOptions))
            if reason:
                raise UnsupportedProblem(reason)
        try:
            return _Fused._gradients(ctx, gradients)
        except KernelNotFound as error:
            raise _for_training(error, _saved_problem(ctx)) from None

    @staticmethod
    def _gradients(ctx: Any, gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        input, weight, *saved = ctx.saved_tensors
        product, input_type, weight_type, bias, residual, *operands = ctx.variables
        options, scalars = ctx.options, saved[len(gradients) + len(operands) :]
        evaluator = _Evaluator((*gradients, *saved), ctx.text, product.shape, options.channels_last)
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
    """Makes the error's command build the whole training step, or the user would meet one miss after another."""
    return error.miss.error(Forward(problem), training=True)


def _saved_problem(ctx: Any) -> Problem:
    _, input, weight, bias, residual, *operands = ctx.variables
    return problem_of(
        input.shape,
        weight.shape,
        input.dtype,
        ctx.options,
        bias=bias is not None,
        residual=residual is not None and residual.shape,
        activation=ctx.activation,
        epilogue=ctx.text and decode_epilogue(ctx.text),
        operands=tuple(map(tensor_type, operands)),
    )


class _Refusing(torch.autograd.Function):
    """Runs a call that has no gradient formula. Without this node, a gradient would silently lack the call's share."""

    @staticmethod
    def forward(ctx: Any, call: Call, run: Run, reason: str, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        ctx.reason = reason
        return tuple(run(call))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise UnsupportedProblem(ctx.reason)


def _why_no_gradient(call: Call) -> str | None:
    if call.feed is not None:
        return "this layer was fused with the work before it for inference, and has no gradient"
    if call.epilogue is not None and not has_gradient(decode_epilogue(call.epilogue)):
        return "this layer was fused with a gate or a norm for inference, and has no gradient"
    if any(each.requires_grad for each in split_scalars(call.operands, call.epilogue)[1]):
        return _HOST_SCALAR
    return None


def _every_tensor(call: Call) -> tuple[Tensor | None, ...]:
    return call.tensors if call.feed is None else (*call.tensors, *call.feed.tensors)


def differentiable(call: Call, run: Run) -> list[Tensor]:
    if reason := _why_no_gradient(call):
        return list(_Refusing.apply(call, run, reason, *_every_tensor(call)))
    results = _Fused.apply(call, run, *call.tensors)
    count = 1 if call.epilogue is None else len(decode_epilogue(call.epilogue))
    return list(results[: count + call.keep_preactivation])


def _is_differentiated(tensors: Sequence[Tensor | None]) -> bool:
    """Whether the call must go through an autograd Function. In forward mode it must, so that a tangent is refused."""
    requires_grad = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)
    return requires_grad or is_in_forward_mode()


def _below_autograd(call: Call) -> list[Tensor]:
    with BelowAutograd():
        return forward_op(call)(*call.op_arguments())


def _forward_kernel(parse: Callable[[Sequence[Any]], Call], *arguments: Any) -> list[Tensor]:
    call = parse(arguments)
    return differentiable(call, _below_autograd) if _is_differentiated(_every_tensor(call)) else _below_autograd(call)


def _writing_kernel(op: Any, parse: Callable[[Sequence[Any]], Call], results: list[Tensor], *arguments: Any) -> None:
    call = parse(arguments)
    if _is_differentiated((*results, *_every_tensor(call))):
        raise UnsupportedProblem(f"{op} writes to its arguments, and has no gradient")
    with BelowAutograd():
        op(results, *call.op_arguments())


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
    if any(ctx.needs_input_grad[0][len(inputs) :]):
        raise UnsupportedProblem(_HOST_SCALAR)
    evaluator = _Evaluator((outer, result, *given), ctx.expression, outer.shape, ctx.channels_last)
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
# The forward ops get their own autograd kernels, since `register_autograd` cannot also ask for the pre-activation.
for _op in (*FORWARD, *FORWARD_UNCAPTURED):
    LIBRARY.impl(_op, partial(_forward_kernel, Call.of_op), "Autograd")
for _op in (FED, FED_UNCAPTURED):
    LIBRARY.impl(_op, partial(_forward_kernel, Call.of_fed_op), "Autograd")
for _op in (*FORWARD_INTO, FED_INTO):
    LIBRARY.impl(_op, partial(_writing_kernel, _op, Call.of_fed_op if _op is FED_INTO else Call.of_op), "Autograd")
for _op in (*INPUT_GRADIENT, *WEIGHT_GRADIENT):
    _register(_op, partial(_product_backward, _op in INPUT_GRADIENT), setup_context=_save_factors)
for _op in (POINTWISE, POINTWISE_UNCAPTURED):
    _register(_op, _pointwise_backward, setup_context=_save_pointwise)
_register(SUM_TO, _sum_backward, setup_context=_save_source)
