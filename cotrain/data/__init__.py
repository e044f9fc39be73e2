"""Reading datasets and files into examples."""
