"""Lets a plan rerun whole calls of a model's blocks. Importing this imports torch."""

from .watcher import Watcher

__all__ = ["Watcher"]
