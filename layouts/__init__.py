"""Views from GEMM coordinates to tensors, and the tensor maps that TMA reads them through.

The modules here are the host halves: plain Python that computes launch arguments and checks limits. The device halves,
which build CuTe layouts from those arguments, are in `device`; only they import the DSL.
"""
