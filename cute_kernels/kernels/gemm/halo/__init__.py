"""The parts of the implicit GEMM that load each pixel once. All its other parts serve these unchanged."""
