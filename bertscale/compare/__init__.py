"""`bertscale compare`: several models on a suite of tasks, over seeds and learning rates."""
