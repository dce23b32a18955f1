"""JAX: the same kernel libraries, called through XLA's foreign function interface."""
