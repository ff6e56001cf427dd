"""Epilogues as data: the tree, its operations, its derivatives and its text form."""

from .tree import ACCUMULATOR, ACTIVATIONS, ARITY, IDENTITY, Epilogue, Expr, apply, constant, operand

__all__ = ["ACCUMULATOR", "ACTIVATIONS", "ARITY", "IDENTITY", "Epilogue", "Expr", "apply", "constant", "operand"]
