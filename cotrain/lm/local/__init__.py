"""A Hugging Face language model in this process."""
