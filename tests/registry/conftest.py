from .support import compiled, registry  # noqa: F401
