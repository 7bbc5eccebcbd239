"""Runs a scheduler class of vLLM's on simulated time, with no GPU, weights or engine process."""

from .build import is_async
from .driver import Driver

__all__ = ["Driver", "is_async"]
