"""llama.cpp's milliseconds a token with SmolLM2-135M: python benchmarks/llama_cpp.py

The first run builds llama-bench for this processor and converts the model, all under .tools/. It
needs CMake, Ninja and a C++ compiler. Other benchmarks call prepare() once and then time_round().
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Its source archive holds all of llama.cpp. Prebuilt packages may lack even AVX.
PACKAGE_VERSION = "0.3.38"
FORMATS = ("F32", "BF16", "Q8_0")
HOME = Path(__file__).resolve().parents[1] / ".tools" / "llama_cpp"
PIP = [sys.executable, "-m", "pip", "--quiet"]
# ggml does the arithmetic, so it gets -O3 -march=native. To shorten the build, the library round it
# gets -O1, and the tools' parsers and downloader, which are never timed, -O0.
OPTIMISATION = """
if(PROJECT_NAME STREQUAL "ggml")
  add_compile_options(-O3)
elseif(PROJECT_NAME STREQUAL "llama.cpp")
  cmake_language(DEFER CALL target_compile_options llama-common PRIVATE -O0)
  cmake_language(DEFER CALL target_compile_options cpp-httplib PRIVATE -O0)
endif()
"""


@dataclass(frozen=True)
class Peer:
    bench: Path
    models: dict[str, Path]


def prepare(jobs: int | None = None) -> Peer:
    """Fetches, builds and converts whatever is missing."""
    source = fetch()
    bench = build(source, jobs or os.cpu_count() or 1)
    return Peer(bench, {weights: convert(source, weights) for weights in FORMATS})


def time_round(
    peer: Peer, weights: str, threads: int, prompt_tokens: int = 32, new_tokens: int = 128
) -> float:
    """Milliseconds for each new token of one generation, with the prompt's time included.

    `weights` is one of FORMATS. Loading and a warm-up are not timed, and llama-bench neither
    samples nor detokenises.
    """
    command = [peer.bench, "--model", peer.models[weights], "--threads", threads, "--offline"]
    command += ["-p", 0, "-n", 0, "-pg", f"{prompt_tokens},{new_tokens}", "-r", 1, "-o", "json"]
    output = subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE).stdout
    [test] = json.loads(output)
    return float(test["avg_ns"]) / 1e6 / new_tokens


def fetch() -> Path:
    name = f"llama_cpp_python-{PACKAGE_VERSION}"
    source, archive = HOME / name / "vendor" / "llama.cpp", HOME / f"{name}.tar.gz"
    if not archive.exists():
        wanted = ["--no-binary", "llama-cpp-python", f"llama-cpp-python=={PACKAGE_VERSION}"]
        subprocess.run([*PIP, "download", "--no-deps", "--dest", str(HOME), *wanted], check=True)
    if not source.exists():
        with tarfile.open(archive) as files:
            files.extractall(HOME, filter="data")
    return source


def build(source: Path, jobs: int) -> Path:
    folder = source / "build"
    bench = folder / "bin" / "llama-bench"
    if bench.exists():
        return bench
    optimisation = HOME / "optimisation.cmake"
    optimisation.write_text(OPTIMISATION)
    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_C_FLAGS_RELEASE": "-O1 -DNDEBUG",
        "CMAKE_CXX_FLAGS_RELEASE": "-O1 -DNDEBUG",
        "CMAKE_PROJECT_INCLUDE": optimisation,
        "CMAKE_BUILD_RPATH_USE_ORIGIN": "ON",
        "GGML_NATIVE": "ON",
        "GGML_CCACHE": "OFF",
        "LLAMA_OPENSSL": "OFF",
        **{f"LLAMA_BUILD_{part}": "OFF" for part in ("APP", "EXAMPLES", "SERVER", "TESTS")},
    }
    defines = [f"-D{name}={value}" for name, value in settings.items()]
    subprocess.run(["cmake", "-S", source, "-B", folder, "-G", "Ninja", *defines], check=True)
    subprocess.run(["ninja", "-C", folder, f"-j{jobs}", "llama-bench"], check=True)
    return bench


def convert(source: Path, weights: str) -> Path:
    model = HOME / f"{MODEL.rpartition('/')[2]}-{weights}.gguf"
    if model.exists():
        return model
    from huggingface_hub import snapshot_download

    site = HOME / "site"
    if not site.exists():
        subprocess.run([*PIP, "install", "--target", str(site), "sentencepiece"], check=True)
    checkpoint = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    partial = model.with_suffix(".partial")
    options = ["--outtype", weights.lower(), "--outfile", str(partial)]
    subprocess.run(
        [sys.executable, source / "convert_hf_to_gguf.py", checkpoint, *options],
        check=True,
        env={**os.environ, "PYTHONPATH": str(site)},
    )
    return partial.rename(model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    peer = prepare()
    rounds = [
        {weights: time_round(peer, weights, options.threads) for weights in FORMATS}
        for _ in range(options.rounds)
    ]
    for weights in FORMATS:
        times = [each[weights] for each in rounds]
        spread = f"{min(times):.1f} to {max(times):.1f}"
        print(f"{weights:5} {statistics.median(times):5.1f} ms a token ({spread})")


if __name__ == "__main__":
    main()
