"""A local repository that builds as RCCL does, and an operator that reports what it linked."""

import json
import os
import sys

from support import cli, python, run, write

INSTALL_SH = r"""
    #!/bin/bash
    set -e
    known="FLAGS"
    if [ "$1" = --help ]; then echo "usage: -i|--install --prefix --disable-roctx $known"; exit; fi
    printf '%s\n' "$@" >"$NOTES/arguments"
    echo "$ROCM_HOME $ROCM_PATH" >"$NOTES/homes"
    echo built >>"$NOTES/builds"
    while [ $# -gt 0 ]; do
      case $1 in
        --install) ;;
        --prefix) prefix=$2; shift ;;
        --amdgpu_targets) shift ;;
        *) [[ " $known " == *" $1 "* ]] || { echo "unrecognized option $1"; exit 1; } ;;
      esac
      shift
    done
    mkdir -p $prefix/lib $prefix/include/rccl
    echo 'extern "C" int ncclGetVersion(int*);' >$prefix/include/rccl/rccl.h
    echo "prefix=$prefix" >$prefix/lib/rccl.pc
    echo 'int ncclGetVersion(int* version) { *version = VERSION; return 0; }' |
      gcc -xc - -shared -fPIC -Wl,-soname,librccl.so.1 -o $prefix/lib/librccl.so.1
    ln -s $prefix/lib/librccl.so.1 $prefix/lib/librccl.so
    ENDING
    """
ALL_FLAGS = "--disable-colltrace --disable-msccl-kernel --disable-mscclpp"
_SETTINGS = ("ROCM", "RCCL", "NCCL", "AMDGPU", "CONDA", "CUBLASLT", "LD_LIBRARY_PATH")


class Site:
    """An empty ROCm folder, an empty cache, and a repository in place of RCCL's."""

    def __init__(self, root, monkeypatch):
        self.root, self.repository = root, root / "rccl"
        self.rocm, self.prefix = root / "rocm", root / "prefix"
        for name in [name for name in os.environ if name.startswith(_SETTINGS)]:
            monkeypatch.delenv(name)
        for name, value in {
            "ROCM_HOME": self.rocm,
            "RCCL_INSTALL_PREFIX": self.prefix,
            "OPFORGE_CACHE_DIR": root / "cache",
            "NOTES": root,
            "GIT_ALLOW_PROTOCOL": "file",  # No test may reach a recipe's real source.
        }.items():
            monkeypatch.setenv(name, str(value))
        run("git", "init", "-q", self.repository)

    def git(self, *words):
        author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        return run("git", *author, *words, cwd=self.repository).stdout.strip()

    def commit(self, branch="rocm-7.0.0", version=1, flags=ALL_FLAGS, ending="", folder="."):
        text = INSTALL_SH.replace("FLAGS", flags).replace("VERSION", str(version))
        write(self.repository / folder, {"install.sh": text.replace("ENDING", ending)})
        (self.repository / folder / "install.sh").chmod(0o755)
        self.git("checkout", "-q", "-B", branch)
        self.git("add", ".")
        self.git("commit", "-qm", "change")
        return self.git("rev-parse", "HEAD")

    def system_copy(self, version):
        """Runs the script by hand, into the ROCm folder."""
        text = INSTALL_SH.replace("VERSION", str(version)).replace("ENDING", "")
        run("bash", "-c", text, "install.sh", "--prefix", self.rocm)
        (self.root / "builds").unlink()

    def arguments(self, *more):
        return ["deps", "install", "rccl", "--source", self.repository, *more]

    def command_line(self, *more):
        return [sys.executable, "-m", "opforge", *self.arguments(*more)]

    def attempt(self, *more, **options):
        return cli(*self.arguments(*more), check=False, cwd=self.root, **options)

    def install(self, *more, **options):
        return json.loads(cli(*self.arguments("--json", *more), cwd=self.root, **options).stdout)

    def noted(self, name):
        path = self.root / name
        return path.read_text().splitlines() if path.exists() else []


def snapshot(folder):
    return {
        str(path.relative_to(folder)): (
            os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_bytes()
        )
        for path in folder.rglob("*")
    }


def version_project(root, name, header):
    """Its operator `version` gives what ncclGetVersion says."""
    return write(
        root,
        {
            "pyproject.toml": '[project]\nname = "collective"\n[tool.opforge]\n',
            "collective/version/build.toml": f'needs = ["{name}"]\n',
            "collective/version/op.py": """
                from opforge import Tensor, int32, operator

                @operator(dtypes=[int32])
                def version(like: Tensor) -> Tensor:
                    return like.like(())
                """,
            "collective/version/cpu.cc": f"""
                #define OPFORGE_VENDOR_HALF
                #include <{header}>

                #include "op.h"

                struct Version {{
                  Status launch(const Args& args, const Context& context) const {{
                    return ncclGetVersion(args.out.data<int32_t>()) ? context.fail("no") : ok;
                  }}
                }};
                OPFORGE_KERNEL(Version)
                """,
        },
    )


def call_version(project, **options):
    code = """
        import sys, torch, opforge
        print(int(opforge.load(sys.argv[1]).version(torch.zeros(1, dtype=torch.int32))))
        """
    return int(python(code, project, **options).stdout)
