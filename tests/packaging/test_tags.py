import os

import pytest

from opforge import Error
from opforge.packaging.tags import Linkage, choose_tag, platform_tag, read_linkage
from support import run

HOST = ("x86_64", 36)


@pytest.mark.parametrize(
    ("versions", "tag"),
    [
        ("", "manylinux_2_17_x86_64"),
        ("GLIBC_2.2.5 GLIBCXX_3.4 GCC_3.0", "manylinux_2_17_x86_64"),
        ("GLIBC_2.4 CXXABI_1.3.9", "manylinux_2_24_x86_64"),
        ("GLIBC_2.34 GLIBC_2.4", "manylinux_2_34_x86_64"),
        ("GLIBC_2.14 GLIBCXX_3.4.30", "manylinux_2_35_x86_64"),
        ("GLIBC_ABI_DT_RELR", "manylinux_2_36_x86_64"),
        ("GLIBC_PRIVATE", "linux_x86_64"),
        ("GLIBCXX_3.4.99", "linux_x86_64"),
        ("GLIBCXX_3.4.32", "linux_x86_64"),  # manylinux_2_39, which this host could not install.
    ],
)
def test_the_newest_symbol_decides(versions, tag):
    assert choose_tag([Linkage("x86_64", (), frozenset(versions.split()))], (), HOST) == tag


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="glibc has it for Arm only from 2.38")
def test_the_vector_maths_library_is_promised_only_from_2_24(tmp_path):
    library = tmp_path / "k.so"
    run("g++", "-xc", "-shared", "-", "-o", library, "-Wl,--no-as-needed", "-lmvec", input="")

    assert "GLIBC_2.24" in read_linkage(library).versions


def test_a_library_from_outside_the_wheel_forfeits_manylinux():
    linkage = Linkage("aarch64", ("libvendor.so.1",))
    assert choose_tag([linkage], (), HOST) == "linux_aarch64"
    assert choose_tag([linkage], ["libvendor.so.1"], HOST) == "manylinux_2_17_aarch64"


def test_two_kinds_of_processor_are_refused():
    with pytest.raises(Error, match="aarch64 and x86_64"):
        choose_tag([Linkage("x86_64"), Linkage("aarch64")], (), HOST)


def test_a_damaged_native_file_is_named(tmp_path):
    (tmp_path / "libcut.so").write_bytes(b"\x7fELF\x02\x01")
    with pytest.raises(Error, match=r"libcut\.so is damaged"):
        platform_tag([tmp_path / "libcut.so"])
