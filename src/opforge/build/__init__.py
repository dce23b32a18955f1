"""Compiles each kernel of a project into its own cached library."""
