"""Reading a cubin's machine code, and the rules that it must keep."""
