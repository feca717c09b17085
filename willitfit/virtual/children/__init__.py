"""Hands the virtual GPU on to child processes."""
