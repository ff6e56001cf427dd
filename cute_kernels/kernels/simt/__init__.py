"""The kernels that use no tensor core."""
