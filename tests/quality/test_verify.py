"""verify catches each kind of fault in a real kernel."""

import json

import pytest

from support import cli, edit
from support.verifying import failures

LOOP = "out[i] = alpha * x[i] + y[i];"
END = "return ok;"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (LOOP, "out[i] = alpha * x[i] + y[i] * (i == 4000 ? 1.001f : 1.0f);", "wrong in 1 of 4191"),
        (LOOP, "if (i != 5) " + LOOP, "left 1 of 7 elements of out unwritten"),
        (END, "out[args.x.numel()] = 0;" + END, "wrote out of bounds, at byte 4 of out"),
        (END, "out[-1] = 0;" + END, "wrote out of bounds, at byte -4 of out"),
        (END, "if (args.x.numel()) const_cast<T*>(y)[0] = 0;" + END, "changed y"),
        (LOOP, "out[i] = alpha * x[i] + y[i] + 0 * x[i + 1];", "it is nan"),
        ("  Status launch", "static constexpr bool strided = true;\nStatus launch", "stepped"),
        (
            "  Status launch",
            'Status plan(const Args&, Plan& p) { return p.decline("no"); }\nStatus launch',
            "declined every sample: no",
        ),
        (END, "return nonsense;", "nonsense"),
    ],
    ids=["value", "unwritten", "after", "before", "input", "read", "strides", "declines", "build"],
)
def test_a_faulty_kernel_fails(scaffold, old, new, message):
    edit(scaffold / "src/myops/scale_add/cpu.cc", old, new)

    found = failures(scaffold)

    assert list(found) == ["vendor.cpu"] and message in found["vendor.cpu"]


def test_a_wrong_gradient_fails(scaffold):
    edit(scaffold / "src/myops/scale_add/op.py", "return grad * alpha, grad", "return grad, grad")

    assert "the gradient of x is wrong" in failures(scaffold)["vendor.cpu"]


def test_an_operator_without_samples_is_not_passed(scaffold):
    edit(scaffold / "src/myops/scale_add/op.py", "@scale_add.samples", "")

    assert "has no samples" in failures(scaffold)["contract"]


def test_the_command_reports_json_and_exits_with_one(scaffold):
    edit(scaffold / "src/myops/scale_add/cpu.cc", "+ y[i]", "- y[i]")
    edit(
        scaffold / "src/myops/scale_add/reference.py",
        "import torch",
        "import torch\nprint('noise')",
    )

    done = cli("verify", "--device", "cpu", "--json", cwd=scaffold, check=False)

    results = [
        (each["op"], each["impl"], each["ok"]) for each in json.loads(done.stdout)["results"]
    ]
    assert results == [("scale_add", "vendor.cpu", False), ("scale_add", "reference.torch", True)]
    assert done.returncode == 1


def test_small_values_get_a_small_tolerance(scaffold):
    edit(scaffold / "src/myops/scale_add/op.py", "normal(*shape)", "normal(shape, std=1e-7)")
    edit(scaffold / "src/myops/scale_add/cpu.cc", LOOP, "out[i] = 0;")

    assert "float32[], contiguous: out is wrong" in failures(scaffold)["vendor.cpu"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [('"_gradients": ["X"]', "'X', which is no parameter"), ('"alpha": 1 / 0', "ZeroDivision")],
)
def test_a_faulty_sample_fails(scaffold, entry, message):
    edit(scaffold / "src/myops/scale_add/op.py", '"alpha": 0.75', entry)

    assert message in failures(scaffold)["contract"]
