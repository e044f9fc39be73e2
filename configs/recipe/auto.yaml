# @package _global_
# The defaults of the other groups are this recipe.
recipe: auto
