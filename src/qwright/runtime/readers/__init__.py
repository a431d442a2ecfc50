"""One module for each form that data comes in, and the parts that they share."""
