"""Plans for the kernels that use no tensor core."""
