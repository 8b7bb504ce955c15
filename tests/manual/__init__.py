"""Tests of ``ebbtide.activation_memory``."""
