"""Holds docs/python.md to the code. It reads sources, so it needs no JAX, MindSpore or TRL."""

import ast
import inspect
import re
import textwrap

import opforge
from opforge.contract import Contract
from support import REPOSITORY

PACKAGE = REPOSITORY / "src/opforge"
PAGE = (REPOSITORY / "docs/python.md").read_text()


def documented():
    """Each name in the first column of a table, with the text of its parameters, if any."""
    cells = re.findall(r"^\| (`.*?`) \|", PAGE, re.MULTILINE)
    return dict(re.findall(r"`@?([\w.]+)(\(.*?\))?`", " ".join(cells)))


def definition(function):
    return ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]


def public():
    """Each public name, with its definition if it is called."""
    found = {}
    for name in opforge.__all__:
        value = getattr(opforge, name)
        found[name] = definition(value) if inspect.isfunction(value) else None
    for path in set(PACKAGE.glob("[a-z]*.py")) - {PACKAGE / "toml.py"}:  # That one is internal.
        source = path.read_text()
        exports = re.search(r"^__all__ = (\[.*?\])", source, re.MULTILINE | re.DOTALL)
        for name in ast.literal_eval(exports[1]) if exports else ():
            node = named(ast.parse(source).body, name)
            if isinstance(node, ast.ClassDef):
                node = named(node.body, "__init__")
            found[f"opforge.{path.stem}.{name}"] = node
    found["Tensor.like"] = definition(opforge.Tensor.like)
    for name in ("backward", "tolerance", "check", "variants"):
        found[f"NAME.{name}"] = definition(getattr(Contract, name))
    return found | {"NAME.samples": None, "NAME.benchmarks": None}


def named(body, name):
    return next(node for node in body if getattr(node, "name", None) == name)


def parameters(function):
    """As the page writes them: without annotations or self, and with double quotes."""
    function.args.args = [each for each in function.args.args if each.arg != "self"]
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    return f"({ast.unparse(function.args)})".replace("'", '"')


def test_every_public_name_is_there_with_its_signature():
    assert documented() == {name: parameters(f) if f else "" for name, f in public().items()}


def test_every_operator_of_the_library_links_to_a_page_about_it():
    links = re.findall(r"\[(`.*?`)\]\((operators/\w+\.md)\)", PAGE)
    pages = {name: page for names, page in links for name in re.findall(r"\w+", names)}
    operators = {path.parent.name for path in (PACKAGE / "ops").rglob("op.py")}

    assert set(pages) == {name for name in operators if not name.endswith("_backward")}
    for name, page in pages.items():
        assert name in (REPOSITORY / "docs" / page).read_text()
