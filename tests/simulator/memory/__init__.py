"""Global, shared and tensor memory, each with the checks on who may touch it."""
