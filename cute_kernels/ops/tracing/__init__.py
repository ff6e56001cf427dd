"""From a function of torch operations to an epilogue tree."""
