"""Everything that torch sees. Importing this package registers the ops, as loading an exported program needs."""

from ..torch_private import prepare_read_only_host
from . import autograd, flops  # noqa: F401

prepare_read_only_host()
