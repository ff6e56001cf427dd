"""What a whole model would cost, counted with no GPU. `python -m tools.traffic` prints it."""
