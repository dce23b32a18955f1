"""Builds and packs graph-pass plugins, which link against MindSpore. Nothing here imports it."""
