"""Reruns of whole blocks."""
