"""The environment variables that the package's code names. Comments and docstrings do not count."""

import ast
import re
from pathlib import Path

import tomli

import opforge

PACKAGE = Path(opforge.__file__).parent
VARIABLE = re.compile(r"[A-Z][A-Z0-9]*(?:_[A-Z0-9]+)+|CXX")


def variables():
    found = set()
    for path in PACKAGE.rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_bytes()))
        found |= {node.value for node in nodes if isinstance(node, ast.Constant)}
    for path in PACKAGE.rglob("*.h"):
        found |= set(re.findall(r'getenv\("(\w+)"\)', path.read_text()))
    for path in PACKAGE.rglob("recipes/*.toml"):
        found |= set(VARIABLE.findall(str(tomli.loads(path.read_text()))))
    return {name: {} for name in sorted(filter(VARIABLE.fullmatch, map(str, found)))}
