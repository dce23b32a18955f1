import sys
from collections import Counter
from typing import Annotated, Any

import typer

import opforge
from opforge import platforms
from opforge.cli.options import Json
from opforge.cli.output import document, print_error, print_json, print_table, say
from opforge.diagnose.doctor import PlatformReport, Report, examine
from opforge.platforms import Finding

_SEVERITIES = ("error", "warning", "note")


def command(
    require: Annotated[
        list[str] | None,
        typer.Option(
            metavar="P", help="Exit 1 unless its device and toolchain are usable. Repeatable."
        ),
    ] = None,
    json: Json = False,
) -> None:
    """Show the devices, SDKs, compilers and frameworks here, and what to fix."""
    required = {platforms.get(name).name for name in require or ()}
    report = examine()
    unmet = [each for each in report.platforms if each.name in required and each.why_unusable]
    if json:
        print_json({"ok": not unmet, **_document(report)})
    else:
        _show(report)
    for each in unmet:
        print_error(f"{each.name} is required, and is not usable: {each.why_unusable}")
    raise typer.Exit(1 if unmet else 0)


def _findings(report: Report) -> list[tuple[str | None, Finding]]:
    """The gravest first. A fault that several platforms meet, as with CXX, is told once."""
    owners: dict[Finding, str | None] = dict.fromkeys(report.findings)
    for platform in report.platforms:
        for finding in platform.findings:
            owners.setdefault(finding, platform.name)
    ordered = sorted(owners, key=lambda finding: _SEVERITIES.index(finding.severity))
    return [(owners[finding], finding) for finding in ordered]


def _document(report: Report) -> dict[str, Any]:
    return {
        "platforms": [
            {
                "name": each.name,
                "home": each.survey.home,
                "compiler": _compiler(each),
                "version": each.survey.version,
                "devices": [document(one, "name", "arch", "driver") for one in each.survey.devices],
                "usable": each.why_unusable is None,
                "reason": each.why_unusable,
            }
            for each in report.platforms
        ],
        "frameworks": [{"name": n, "version": v} for n, v in report.frameworks.items()],
        "findings": [
            {"platform": name, **document(finding, "severity", "kind", "summary", "fix")}
            for name, finding in _findings(report)
        ],
    }


def _show(report: Report) -> None:
    rows = [
        (
            each.name,
            "no" if each.why_unusable else "yes",
            each.survey.version or "-",
            _compiler(each) or (f"not usable ({each.survey.home})" if each.survey.home else "-"),
            _devices(each),
        )
        for each in report.platforms
    ]
    print_table(("platform", "usable", "version", "compiler", "devices"), rows)
    python = sys.version.split()[0]
    versions = {"opforge": opforge.__version__, "Python": python, **report.frameworks}
    say("\n" + ", ".join(f"{name} {version}" for name, version in versions.items()))
    findings = _findings(report)
    for name, finding in findings:
        say(f"\n{finding.severity}: {f'{name}: ' if name else ''}{finding.summary}")
        say(f"  try: {finding.fix}")
    if not findings:
        say("\nNothing to fix.")


def _compiler(report: PlatformReport) -> str | None:
    return report.survey.toolchain.compiler[0] if report.survey.toolchain else None


def _devices(report: PlatformReport) -> str:
    groups = []
    for (name, arch, driver), count in Counter(report.survey.devices).items():
        details = ", ".join(filter(None, (arch, driver and f"driver {driver}")))
        groups.append(f"{count} x " * (count > 1) + name + f" ({details})" * bool(details))
    return "; ".join(groups) or "-"
