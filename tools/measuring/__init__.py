"""The parts of the benchmark: what is measured, on what, and how it is kept and shown."""
