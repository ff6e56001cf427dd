"""The kernels, in the CuTe DSL. Importing any module below this one imports the DSL."""
