"""What a step will cost in arithmetic, memory and time, worked out before it runs."""
