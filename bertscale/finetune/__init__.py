"""Fine-tuning and prediction, on the same loop as pretraining. `tasks/` has one file for each kind of task."""
