"""Graph passes for MindSpore. Call register() before compiling a graph."""

import sys

import opforge.mindspore

MARK = "duplicate_on_multiple_users"


def register():
    return opforge.mindspore.register_plugin(sys.modules[__name__], "passes")


def mark(primitive):
    """Have each consumer of this operator compute it afresh, so that no result is kept for long."""
    return primitive.add_prim_attr(MARK, True)
