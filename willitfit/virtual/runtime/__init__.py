"""The stand-in CUDA runtime: its C source, how it is built, and its Python side."""
