"""The measuring scope: the one way to PyTorch's memory counters, and `measure` and `budget` on top of it."""
