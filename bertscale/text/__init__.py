"""Sentences, tokenizers and vocabularies. This package needs no torch."""
