"""The demo, mostly on the small model that it uses when it cannot download one."""

import runpy
import sys

import pytest
import transformers

import opforge
from support import REPOSITORY, run


@pytest.fixture
def demo(monkeypatch):
    def offline(name):
        raise OSError("no network")

    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", offline)
    return runpy.run_path(REPOSITORY / "examples/demo.py")


def test_it_runs_on_kernels_and_times_every_rival(demo, capsys):
    status = demo["main"]()

    printed = capsys.readouterr()
    assert status == 0, printed.out + printed.err
    rows = printed.out.partition("interleaved rounds\n")[2].splitlines()
    assert [row[:22].strip() for row in rows] == ["stock", "stock, static cache", "opforge"]


@pytest.mark.slow
def test_it_runs_the_pretrained_model():
    output = run(sys.executable, REPOSITORY / "examples/demo.py").stdout

    assert "small random model" not in output and "The tokens match" in output
    assert "vendor." in output and "reference" not in output


def test_it_fails_and_times_nothing_if_a_reference_ran(demo, capsys):
    with opforge.policy(per_op={"swiglu": ["reference"]}):
        assert demo["main"]() == 1

    printed = capsys.readouterr()
    assert "swiglu ran reference.torch" in printed.err
    assert "tokens a second" not in printed.out


def test_it_fails_if_a_part_of_the_model_was_left_unchanged(demo, capsys, monkeypatch):
    accelerate = opforge.accelerate
    monkeypatch.setattr(opforge, "accelerate", lambda model: accelerate(model, skip=["rope"]))

    assert demo["main"]() == 1
    assert "rope was never called" in capsys.readouterr().err


def test_it_fails_if_the_stock_loop_ran(demo, capsys):
    with opforge.policy(per_op={"sample": ["reference"]}):
        assert demo["main"]() == 1

    printed = capsys.readouterr()
    assert "sample would run its reference" in printed.out
    assert "decode_linear was never called" in printed.err


def test_each_rival_takes_each_place_in_the_order(demo):
    order = []

    demo["race"]({name: lambda name=name: order.append(name) or [0] for name in "abc"})

    assert "".join(order) == "abc" + "bca" + "cab"
