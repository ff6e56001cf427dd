"""`python tools/precompile.py resnet50` is `cute-kernels precompile resnet50`."""

import sys

from cute_kernels.cli import main

if __name__ == "__main__":
    main(["precompile", *sys.argv[1:]])
