"""Argument checks and pytree arithmetic, which every layer uses."""
