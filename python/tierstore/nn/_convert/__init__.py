"""Recipes that make a module's weights from the tensors of a file."""
