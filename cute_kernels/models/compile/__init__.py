"""The graph pass behind `torch.compile(model, backend="cute_kernels")`."""
