"""Classifiers on a pretrained Hugging Face or sentence-transformers encoder."""
