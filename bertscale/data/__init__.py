"""What the trainer reads: the shard format, the manifest, the order of examples and masks. No torch is needed."""
