"""Recipes: a file that names a model, the steps to take, and where the result goes."""
