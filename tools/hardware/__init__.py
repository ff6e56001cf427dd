"""The parts of the hardware check: its steps, what is carried to the GPU host, and how steps run there."""
