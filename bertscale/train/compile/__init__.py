"""Compiling a model, checking the result, and replaying it as CUDA graphs."""
