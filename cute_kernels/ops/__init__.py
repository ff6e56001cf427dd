"""Everything that torch sees. Importing this package registers the ops, as loading an exported program needs."""

from . import autograd, flops  # noqa: F401
