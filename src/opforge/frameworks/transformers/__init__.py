"""The names that models pickled with the first release hold. `accelerate` is in opforge.models."""
