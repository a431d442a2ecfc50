"""The allocator: order the steps to a higher precision, and take those that a goal needs."""
