"""The evidence that a changed model still works."""
