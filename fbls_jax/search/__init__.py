"""Choosing a step size. Imports from `jacobian` at most."""
