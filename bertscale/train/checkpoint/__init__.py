"""The run folder and its checkpoints: their format, saving, resuming and export."""
