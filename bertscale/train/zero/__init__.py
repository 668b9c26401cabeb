"""All that touches DeepSpeed, and the optimizers that work on its flat partitions."""
