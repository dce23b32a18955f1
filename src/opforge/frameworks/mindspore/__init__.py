"""MindSpore: the same kernel libraries, called through its AOT custom operators."""
