"""Stands in for a vendor's compiler: records its arguments, and does the work with g++."""

import json
import re
import subprocess
import sys
from pathlib import Path

VENDORS_OWN = r"-xasc|-mtgpu|--?(npu|xpu|offload)-arch=.*|--(maca|musa)-path=.*|--target=.*"


def main(log, *arguments):
    if arguments == ("--version",):
        return print("stand-in clang version 15.0.0")
    with open(log, "a") as file:
        print(json.dumps(arguments), file=file)

    flags, language = [], None
    for previous, flag in zip((None, *arguments), arguments, strict=False):
        if previous == "-x":
            language = flag
        elif flag != "-x" and not re.fullmatch(VENDORS_OWN, flag):
            flags.append(flag)
    if "-c" not in flags:
        return subprocess.call(["g++", *flags])

    *options, _, source, _, output = flags
    marks = [f"-D__{language.upper()}CC__"] if language in ("maca", "musa") else []
    marks += [f"-D__NPU_ARCH__={n}" for n in re.findall(r"npu-arch=dav-(\d+)", " ".join(arguments))]
    if status := subprocess.call(
        ["g++", *options, *marks, "-O0", "-E", "-xc++", source, "-o", "all.ii"]
    ):
        return status
    text = Path("all.ii").read_text()
    Path("all.ii").write_text(re.sub(r"(\w+)<<<(.*?)>>>", r"wavefronts::launcher(\1, \2)", text))
    # Kernels read one type's memory as another's, as device compilers allow.
    last = ("-O0", "-w", "-fno-strict-aliasing", "-c", "all.ii", "-o", output)
    return subprocess.call(["g++", "-std=c++17", "-fPIC", "-fvisibility=hidden", *last])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
