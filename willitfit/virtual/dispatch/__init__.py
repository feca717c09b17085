"""What happens when PyTorch calls a CUDA operator on the virtual GPU."""
