"""Describes the public surface of whichever opforge is imported, in the terms of growth.py."""
