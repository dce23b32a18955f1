"""Finds out what a Python function computes, and what that answer depends on."""
