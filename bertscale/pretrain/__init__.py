"""Masked-token pretraining as a job for the step loop, and the commands around it."""
