"""One file to deploy: an exported program, with the kernels that its fusion needs inside."""
