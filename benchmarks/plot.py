"""The README's plot. Each benchmark replaces its own part of model.json, and all is drawn again."""

import json
from pathlib import Path
from typing import Any

DOCS = Path(__file__).parents[1] / "docs"

Panels = dict[str, dict[str, float]]
"""For each title, each rival's figure."""


def publish(
    folder: Path,
    name: str,
    machine: str,
    model: str,
    panels: Panels,
    notes: dict[str, str] | None = None,
) -> None:
    """notes: what to write after a rival's figure."""
    record = folder / "model.json"
    results = json.loads(record.read_text()) if record.exists() else {}
    rounded = {title: {k: round(v, 2) for k, v in each.items()} for title, each in panels.items()}
    results[name] = {"machine": machine, "model": model, "panels": rounded}
    if notes:
        results[name]["notes"] = notes
    folder.mkdir(parents=True, exist_ok=True)
    record.write_text(json.dumps(results, indent=2) + "\n")
    draw(results, folder / "model.svg")


def draw(results: dict[str, Any], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    panels = [(part, *panel) for part in results.values() for panel in part["panels"].items()]
    lines = (len(panels) + 1) // 2
    figure = Figure(figsize=(9, 2 * lines), layout="constrained")
    for number, (part, title, values) in enumerate(panels, start=1):
        axes = figure.add_subplot(lines, 2, number)
        colours = ["#1f6feb" if name.startswith("opforge") else "#8b949e" for name in values]
        bars = axes.barh(list(values), list(values.values()), color=colours)
        notes = part.get("notes", {})
        labels = [f"{v:.3g}" + (f" in {notes[k]}" if k in notes else "") for k, v in values.items()]
        axes.bar_label(bars, labels, padding=3)
        axes.set_title(title, loc="left", fontsize=11)
        axes.set_xlabel(f"{part['model']}\n{part['machine']}", loc="left", fontsize=8, color="gray")
        axes.invert_yaxis()
        axes.margins(x=0.6 if notes else 0.15)
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "opforge"}):
        figure.savefig(path, metadata={"Date": None})
