"""Whole models: converting eager ones, compiling graphs, and recording what they run."""
