import shlex

from support import cli, write
from support.abi import shared_library
from support.docs import blocks, fences

PAGE = "docs/upgrades.md"


def test_the_manual_shows_what_the_commands_print(tmp_path):
    write(tmp_path, {info[1]: text for info, text in fences(PAGE) if info[:1] == ["cpp"]})
    for side, extra in (("old", ""), ("new", ", bool")):
        code = f"""
            #include <fw/api.h>
            int fw::Tensor::rank() const {{ return 0; }}
            fw::Tensor fw::scale(Tensor x, float{extra}) {{ return x; }}
        """
        flags = (f"-I{tmp_path / side}", "-DFW_API=")
        shared_library(tmp_path / side / "libfw.so", code, *flags, language="c++")
    code, old = (tmp_path / "src/plugin.cc").read_text(), tmp_path / "old"
    shared_library(
        tmp_path / "build/libplugin.so", code, f"-I{old}", f"-L{old}", "-lfw", language="c++"
    )

    shown = dict(block.removeprefix("$ ").split("\n", 1) for block in blocks(PAGE, "console"))
    assert set(blocks(PAGE, "sh")[0].splitlines()) <= set(shown)
    for command, output in shown.items():
        done = cli(*shlex.split(command)[1:], cwd=tmp_path, check=False)
        assert (done.returncode, done.stdout) == (1, output)
