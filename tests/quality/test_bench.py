import json

from support import cli, edit, write


def test_bench_times_every_candidate_and_draws_them(scaffold, tmp_path):
    edit(scaffold / "src/myops/scale_add/op.py", "1024, 4096", "8, 16")
    peers = """
        def rival(x, y, alpha):
            return alpha * x + y

        def absent(x, y, alpha):
            import not_installed
    """
    write(scaffold, {"src/myops/scale_add/peers.py": peers})
    options = ("--device=cpu", "--dtype=float32", "--rounds=2", "--plot", tmp_path / "plot.svg")

    # Timings are not under test, so neither is the compiler that makes one peer quick.
    done = cli("bench", scaffold, *options, "--json", env={"TORCH_COMPILE_DISABLE": "1"})

    rows = json.loads(done.stdout)["results"]
    assert [(row["direction"], row["candidate"]) for row in rows] == [
        (direction, candidate)
        for direction in ("forward", "backward")
        for candidate in ("vendor.cpu", "eager", "torch.compile", "rival", "copy")
    ]
    moved = rows[0]["gigabytes_per_s"] * rows[0]["median_us"] * 1e3
    assert round(moved) == 3 * 8 * 16 * 4
    assert "absent is left out: No module named 'not_installed'" in done.stderr
    assert "scale_add backward, float32[8, 16]" in done.stderr  # The table, out of the JSON's way.
    assert "scale_add forward" in (tmp_path / "plot.svg").read_text()
