"""The V-ABS search algorithm, which works with any task and any model."""
