"""The verbs on a whole model: a folder in, and a folder out that its client loads."""
