"""Explains failed builds and binary mismatches."""
