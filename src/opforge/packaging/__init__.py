"""Builds a project's sdist and its one wheel. Needs no framework."""
