"""The modules of recipe_study.py."""
