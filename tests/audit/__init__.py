"""Checks that the operators on the allow-list are safe to rerun."""
