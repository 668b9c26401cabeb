"""Compiling a model, and checking the result."""
