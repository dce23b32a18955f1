import json
import re
from pathlib import Path

import pytest
import torch

import opforge
from opforge.build.recipe import INCLUDE
from support import REPOSITORY, cli, edit, run
from support.docs import blocks

C99 = ("-std=c99", "-pedantic-errors", "-Wall", "-Wextra", "-Werror", f"-I{INCLUDE}")


@pytest.fixture
def c_kernel(scaffold):
    """The scaffold with the manual's plain C kernel as its cpu.cc."""
    source = scaffold / "src/myops/scale_add/cpu.cc"
    source.write_text(blocks("docs/abi.md", "c")[0])
    return source


def test_a_kernel_in_plain_c99_compiles_and_runs(scaffold, c_kernel):
    run("cc", *C99, "-fsyntax-only", "-x", "c", c_kernel)
    ops = opforge.load(scaffold)

    with opforge.trace() as calls:
        assert ops.scale_add(torch.ones(2), torch.ones(2), 3.0).tolist() == [4.0, 4.0]
    assert calls[0].impl == "vendor.cpu"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("OPFORGE_ABI_VERSION,", "2,", "needs: ABI version 1\n  found: ABI version 2"),
        ("alpha: float", "alpha: int", r"found: scale_add\(x: Tensor, y: Tensor, alpha: int\)"),
        ("* opforge_kernel(", "* other_name(", "defines no opforge_kernel"),
    ],
)
def test_a_library_of_another_abi_or_contract_is_refused(scaffold, c_kernel, old, new, message):
    edit(c_kernel, old, new)

    with pytest.raises(opforge.Error, match=message):
        opforge.load(scaffold).scale_add(torch.ones(2), torch.ones(2))


def test_the_structs_are_laid_out_as_released_and_as_dlpack_has_them(tmp_path):
    offsets = {
        "OpforgeValue": {"kind": 0, "alignment": 4, "length": 8, "as": 16},
        "OpforgeContext": {"threads": 4, "device": 8, "stream": 16, "workspace": 24}
        | {"workspace_bytes": 32, "message": 40, "message_capacity": 48, "parallel_for": 56},
        "OpforgePlan": {"workspace_bytes": 8, "copy_mask": 16, "state": 24},
        "OpforgeKernel": {"abi_version": 0, "size": 4, "flags": 8, "signature": 16, "plan": 24}
        | {"launch": 32, "release": 40},
        "OpforgeTensor": {
            field: f"offsetof(DLTensor, {field})"
            for field in ("data", "device", "ndim", "dtype", "shape", "strides", "byte_offset")
        },
    }
    facts = [f"offsetof({s}, {f}) == {at}" for s, of in offsets.items() for f, at in of.items()]
    facts += ["sizeof(OpforgeValue) == 24", "sizeof(OpforgeTensor) == sizeof(DLTensor)"]
    for name in (
        "Int",
        "UInt",
        "Float",
        "Bfloat",
        "Complex",
        "Bool",
        "Float8_e4m3fn",
        "Float8_e5m2",
    ):
        facts.append(f"int(OPFORGE_CODE_{name.upper()}) == int(kDL{name})")
    source = tmp_path / "layout.cc"
    includes = "#include <ATen/dlpack.h>\n#include <opforge/abi.h>\n"
    source.write_text(includes + "".join(f"static_assert({fact});\n" for fact in facts))

    theirs = Path(torch.__file__).parent / "include"
    run("c++", "-std=c++17", "-fsyntax-only", f"-I{INCLUDE}", f"-I{theirs}", source)


def test_the_manual_covers_every_name_in_the_header():
    header = (INCLUDE / "opforge/abi.h").read_text()
    names = set(re.findall(r"\b(?:OPFORGE_\w+|Opforge\w+)", header)) - {"OPFORGE_ABI_H"}
    manual = (REPOSITORY / "docs/abi.md").read_text()

    assert {name for name in names if name not in manual} == set()


def test_kernel_libraries_import_no_framework_and_export_one_function():
    built = cli("build", "--op", "rms_norm", "--arch", "sm_90", "--json", cwd=REPOSITORY)
    paths = [target["path"] for target in json.loads(built.stdout)["targets"] if target["path"]]
    assert paths

    for path in paths:
        imported = run("nm", "-DC", "--undefined-only", path).stdout
        needed = re.findall(r"NEEDED.*\[(lib\w+|ld)", run("readelf", "-d", path).stdout)
        assert not re.search(r"Py|torch|c10|at::|GOMP|omp_|kmp", imported)
        system = {"libc", "libm", "libstdc", "libgcc_s", "libdl", "librt", "ld"}
        # HIP's runtime is shared. A warm cache serves such a library even without hipcc.
        assert set(needed) <= system | {"libamdhip64"}
        assert re.findall(r" T (\w+)", run("nm", "-D", path).stdout) == ["opforge_kernel"]


def test_a_kernel_that_disagrees_with_its_contract_does_not_compile(scaffold):
    edit(scaffold / "src/myops/scale_add/cpu.cc", "const T* y =", "T* y =")

    failed = cli("build", scaffold, "--platform", "cpu", check=False)

    assert failed.returncode == 1
    assert "invalid conversion" in failed.stderr or "cannot initialize" in failed.stderr
