"""Gives the scaffold's operator one new parameter of each sort."""

from support import edit

_PARAMETERS = """= 1.0, shift: float = 0.0, bias: Tensor | None = None,
    *, step: LaunchOnly[int] = 0, limit: float = float("inf"))"""
_REFERENCE = """
def scale_add(x, y, alpha, shift, bias, step, limit):
    return (alpha * x + y + shift + step + (0 if bias is None else bias)).clamp(max=limit)
"""


def grow(project, package="myops"):
    """Only the reference is brought up to date. The folder's own CPU kernel is removed."""
    folder = project / "src" / package / "scale_add"
    edit(folder / "op.py", "= 1.0)", _PARAMETERS)
    edit(folder / "op.py", "from opforge import ", "from opforge import LaunchOnly, ")
    (folder / "reference.py").write_text(_REFERENCE)
    (folder / "cpu.cc").unlink(missing_ok=True)
