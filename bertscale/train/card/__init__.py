"""The model card: what a model folder's README.md says, and how it is written."""
