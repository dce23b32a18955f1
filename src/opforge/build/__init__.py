"""Finds a project's operators and compiles each kernel into its own cached library."""
