"""The filters that judge each document by itself, before it is tokenized. `cleaner.py` runs them."""
