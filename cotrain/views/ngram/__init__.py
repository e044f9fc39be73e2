"""A linear classifier on TF-IDF weights of word and character n-grams. It does not import torch."""
