"""Find the cheapest plan that meets a goal: rank once, order the steps, and try a few."""
