"""Chooses an implementation for each call. Knows no framework."""
