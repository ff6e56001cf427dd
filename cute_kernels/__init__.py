"""Fused convolution and linear kernels for PyTorch."""
