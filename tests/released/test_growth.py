"""The comparison with the record lets a surface grow, and fails on anything else."""

import shutil

import pytest

import opforge
from opforge.cli.commands import new
from opforge.platforms import Platform
from support import edit

from . import released
from .growth import breaks
from .surface import commands, native, python

RELEASED = released()


def allowed(fact, old, new):
    return not breaks({"name": {fact: old}}, {"name": {fact: new}, "newer": {}})


@pytest.mark.parametrize(
    ("signature", "grew"),
    [
        ("(x, eps=0.5, offset=0, *, fast=False)", True),
        ("(x, eps=0.5, *, offset=0, fast=False)", True),
        ("(x=None, eps=0.5, fast=False, **more)", True),
        ("(x, offset=0, eps=0.5, *, fast=False)", False),
        ("(x, eps=0.5, *, fast=False, offset)", False),
        ("(x, epsilon=0.5, *, fast=False)", False),
        ("(x, eps=0.25, *, fast=False)", False),
        ("(x, eps, *, fast=False)", False),
        ("(x, *, eps=0.5, fast=False)", False),
        ("(x, /, eps=0.5, *, fast=False)", False),
        ("(x, eps=0.5)", False),
    ],
)
def test_signatures(signature, grew):
    assert allowed("signature", "(x, eps=0.5, *, fast=False)", signature) == grew


@pytest.mark.parametrize("signature", ["(x, y=1, *rest, **more)", "(x, **more)", "(x, *rest)"])
def test_starred_parameters_keep_what_they_took(signature):
    assert not allowed("signature", "(x, *rest, **more)", signature)


@pytest.mark.parametrize(
    ("schema", "grew"),
    [
        ("(Tensor x, float eps=0.5, float offset=0.) -> Tensor", True),
        ("(Tensor x, float offset=0., float eps=0.5) -> Tensor", False),
        ("(Tensor x, float eps=0.25) -> Tensor", False),
        ("(Tensor y, float eps=0.5) -> Tensor", False),
        ("(Tensor(a!) x, float eps=0.5) -> Tensor", False),
        ("(Tensor x, float eps=0.5) -> (Tensor, Tensor)", False),
    ],
)
def test_schemas(schema, grew):
    assert allowed("schema", "a::f(Tensor x, float eps=0.5) -> Tensor", f"a::f{schema}") == grew


def test_what_is_offered_may_grow_and_what_is_demanded_may_shrink():
    assert allowed("offers", ["a"], ["b", "a"]) and not allowed("offers", ["a", "b"], ["a"])
    assert allowed("demands", ["a"], []) and not allowed("demands", ["a"], ["a", "b"])


def test_breaks_in_python_are_found(monkeypatch):
    monkeypatch.delattr(opforge, "at_most")
    monkeypatch.setattr(opforge, "require", lambda message, condition: None)
    monkeypatch.setattr(Platform, "version", lambda self, home, quick=False: None)

    found = breaks(RELEASED["python"], python.names(RELEASED["python"]))

    assert [line.split()[0] for line in found] == [
        "opforge.platforms:Platform.version:",
        "opforge:at_most",
        "opforge:require:",
    ]


def test_a_renamed_flag_is_found(monkeypatch):
    def command(directory: str, platforms: str = "", json: bool = False): ...

    monkeypatch.setattr(new, "command", command)

    assert breaks(RELEASED["flags"], commands.flags()) == ["opforge new --platform is gone"]


def test_a_moved_field_and_a_renumbered_constant_are_found(tmp_path):
    include = shutil.copytree(native.INCLUDE, tmp_path / "include")
    edit(include / "opforge/abi.h", "void* state;", "void* first; void* state;")
    edit(include / "opforge/abi.h", "OPFORGE_COPY = 3", "OPFORGE_COPY = 30")

    assert breaks(RELEASED["abi"], native.layout(RELEASED["abi"], tmp_path, include)) == [
        "OPFORGE_COPY: value was 3, and is 30",
        "OpforgePlan.state: offset was 24, and is 32",
    ]
