"""State evolution: the layers, run on stand-ins for a large problem."""
