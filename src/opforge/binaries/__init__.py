"""Reads shared libraries, and works out what the dynamic loader would do with them."""
