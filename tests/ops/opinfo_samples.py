"""Saves the samples of PyTorch's own operator tests to the file named on the command line.

It has a process of its own: importing that suite freezes torch's backend switches and replaces Hypothesis's profile.
"""

import sys

import torch

NAMES = ("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "linear")


def main(path):
    from torch.testing._internal.common_methods_invocations import op_db

    def arguments(sample):
        return (sample.input, *sample.args), dict(sample.kwargs)

    saved = {}
    for name in NAMES:
        (info,) = (info for info in op_db if info.name == f"nn.functional.{name}")
        errors = info.error_inputs("cpu") if info.error_inputs_func else ()
        saved[name] = {
            "samples": [arguments(sample) for sample in info.sample_inputs("cpu", torch.float32)],
            "errors": [arguments(error.sample_input) for error in errors],
        }
    torch.save(saved, path)


if __name__ == "__main__":
    main(sys.argv[1])
