"""verify and bench."""
