"""Hides each of PyTorch's private names from opforge in turn, and uses it. Prints the failures.

Each name has a forked child, so that PyTorch is imported once. It is put back once opforge has
looked, since PyTorch needs it too.
"""

import logging.handlers
import os
import pkgutil
import re
import sys
import traceback
from unittest import mock

import torch
import torch._dynamo  # torch.func and fake tensors import it, which is slow.
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import opforge
from opforge.frameworks import private
from opforge.frameworks.torch import compat

COMPAT = compat.__name__


def hidden(path):
    if path.startswith(("_ZN", "ops.")) or re.fullmatch(r"_\w+_hooks|_modules", path):
        return mock.patch.object(private, "getattr", all_but(path), create=True)
    owner, _, name = (path if ":" in path else f"torch:{path}").replace(":", ".").rpartition(".")
    owner = pkgutil.resolve_name(owner)
    if isinstance(owner, type):  # Its methods are inherited from C.
        return mock.patch.object(owner, name, Absent())
    return mock.patch.dict(vars(owner), {k: v for k, v in vars(owner).items() if k != name}, True)


def all_but(path):
    """For names that are found on demand: symbols, operators and a module's own attributes."""
    return lambda owner, name: getattr(owner, "absent" if name == path.split(".")[-1] else name)


class Absent:
    def __get__(self, instance, owner):
        raise AttributeError


def use(project):
    probe = opforge.load(project)
    x, bias = torch.randn(3, 4), torch.randn(3)

    def ours(x):
        return probe.reduce_rows(x, bias)[0].square().sum()

    def theirs(x):
        return (x.sum(1) + bias).square().sum()

    with opforge.trace() as calls:
        assert_close(ours(x), theirs(x))
    assert [call.impl for call in calls] == ["vendor.cpu"]
    leaf = x.clone().requires_grad_()
    assert_close(*(torch.autograd.grad(each(leaf), leaf) for each in (ours, theirs)))
    assert_close(torch.func.grad(ours)(x), torch.func.grad(theirs)(x))
    assert_close(*(torch.func.jvp(each, (x,), (x,)) for each in (ours, theirs)))
    assert_close(torch.vmap(ours)(x[None]), theirs(x)[None])
    with torch.autocast("cpu"):
        assert probe.reduce_rows(x.bfloat16(), bias)[0].dtype == torch.float32
    with opforge.policy(prefer="reference"):
        assert_close(ours(x), theirs(x))
    traced = make_fx(lambda x: probe.positives(x[0]), tracing_mode="symbolic")(x)
    assert "positives" in traced.code
    assert_close(traced(-x), -x[0][x[0] < 0])


def attend(project):
    q = torch.randn(1, 2, 4, 8)
    expected = torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)
    assert_close(opforge.ops.attention(q, q, q, causal=True), expected)


def see_hooks(project):
    from opforge.models.linear import is_plain_linear

    linear = torch.nn.Linear(1, 1)
    linear.register_forward_hook(print)
    assert not is_plain_linear(linear)


def without(path, project):
    log = logging.handlers.BufferingHandler(100)
    logging.getLogger("opforge").addHandler(log)
    del sys.modules[COMPAT], sys.modules[compat.__package__].compat
    with hidden(path):
        fresh = pkgutil.resolve_name(COMPAT)
    special = {"scaled_dot|sdp": attend, "hooks|linear": see_hooks}
    next((check for names, check in special.items() if re.search(names, path)), use)(project)
    assert path in fresh.private.missing
    (warning,) = [each.getMessage() for each in log.buffer if "slower path" in each.msg]
    assert f"has no {path}" in warning


def main(project):
    assert not compat.private.missing and f"{compat.__package__}.host" not in sys.modules
    make_fx(torch.func.grad(torch.sum), tracing_mode="symbolic")(torch.ones(2))  # Warms PyTorch.
    torch.func.jvp(torch.sum, (torch.ones(2),), (torch.ones(2),))
    for path in compat.private.asked:
        if (child := os.fork()) == 0:
            try:
                without(path, project)
            except BaseException:
                print(f"without {path}:", traceback.format_exc(), flush=True)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0, path
    print(len(compat.private.asked), "names")


main(sys.argv[1])
