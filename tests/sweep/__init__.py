"""Runs other people's programs with and without a session, and compares the bits."""
