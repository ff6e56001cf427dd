"""The decoders, by family. Importing a module enters its instructions in the table of decoding.py."""

from . import bulk_copy, conversion, floating, integer, memory, movement, synchronisation, warp, wgmma  # noqa: F401
