"""The decoders, by family. Importing a module enters its instructions in the table of decoding.py."""

from . import (  # noqa: F401
    bulk_copy,
    conversion,
    floating,
    integer,
    launch_control,
    memory,
    movement,
    synchronisation,
    tcgen05,
    tcgen05_mma,
    warp,
    wgmma,
)
