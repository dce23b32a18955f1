"""Sets out what users kept from the release. Binaries are compiled from its own headers."""

import hashlib
import json
import os
import shutil

from support import python, run

from . import RECORDED, WRITTEN

COMPILE = ("c++", "-std=c++17", "-fPIC", "-shared")


def project(folder):
    """The project's checkout, with the shared library that it links."""
    home = shutil.copytree(WRITTEN / "project", folder / "project")
    source = home / "third_party/offset.cc"
    run(*COMPILE, source, "-Wl,-soname,liboffset.so", "-o", source.with_name("liboffset.so"))
    return home


def plugin(folder):
    """A folder for PYTHONPATH, in which the plugin is installed."""
    site = shutil.copytree(WRITTEN / "plugin", folder / "plugin")
    _released_kernel("rms_norm", site / "oldplugin/finished.cc", site / "oldplugin/finished.so")
    return site


def wheel(home, folder):
    """A folder for PYTHONPATH, in which the release's wheel of the project is installed."""
    package = shutil.copytree(home / "src/oldops", folder / "wheel/oldops")
    manifest = json.loads((RECORDED / "manifest.json").read_text())
    for library in manifest["libraries"]:
        path = package / library["path"]
        path.parent.mkdir(parents=True, exist_ok=True)
        flags = ["-DGRAIN=8", "-DDEFAULT_LIMIT=0", f"-I{home}/third_party"]
        for name in library["bundled"]:
            bundled = package / name
            bundled.parent.mkdir(exist_ok=True)
            shutil.copy(home / "third_party" / bundled.name, bundled)
            flags += [bundled, f"-Wl,-rpath,$ORIGIN/{bundled.parent.name}"]
            library["bundled"][name] = _digest(bundled)
        (source,) = package.glob(f"**/{library['operator']}/cpu.cc")
        _released_kernel(library["operator"], source, path, *flags)
        library["digest"] = _digest(path)
    (package / "_opforge/manifest.json").write_text(json.dumps(manifest))
    return package.parent


def build_wheel(home):
    """The project's wheel, from whichever opforge is imported."""
    code = "from opforge.packaging.backend import build_wheel; print(build_wheel('dist'))"
    done = python(code, cwd=home, env={"OPFORGE_WHEEL_PLATFORMS": "cpu"})
    return home / "dist" / done.stdout.strip()


def environment(site):
    """Adds a folder to PYTHONPATH, which names the release while record.py runs."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.getenv("PYTHONPATH")]))}


def _released_kernel(operator, source, library, *flags):
    includes = (f"-I{RECORDED}/include", f"-I{RECORDED}/generated/{operator}")
    run(*COMPILE, "-fvisibility=hidden", *includes, source, *flags, "-o", library)


def _digest(path):
    return f"sha256:{hashlib.sha256(path.read_bytes()).hexdigest()}"
