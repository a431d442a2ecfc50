"""Models as graphs: safe loading and saving, constants, and what operators mean."""
