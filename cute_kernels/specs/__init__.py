"""What shapes each kernel, and the arguments that it takes. Planning and the kernels meet here, with no DSL."""
