"""The implicit GEMM, in parts. `kernel` assembles them."""
