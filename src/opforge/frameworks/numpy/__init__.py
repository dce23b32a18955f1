"""NumPy: the same kernel libraries, called on its arrays."""
