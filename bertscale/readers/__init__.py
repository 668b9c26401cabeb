"""Files to records: the one stack that serves `vocab`, `shard`, `finetune` and `predict`. It needs no torch."""
