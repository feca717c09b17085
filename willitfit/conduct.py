"""Watches how an answer does its work: what it feeds a model, and which of our tools it calls."""

from .checks.batches import Batches, watch_batches
from .checks.restrictions import without

__all__ = ["Batches", "watch_batches", "without"]
