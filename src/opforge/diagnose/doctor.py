"""Looks at every platform and framework, and says what stands in the way of using them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from opforge import platforms
from opforge.binaries.mounts import noexec_mount
from opforge.diagnose import doctor_frameworks
from opforge.errors import Unavailable
from opforge.folders import cache_root
from opforge.platforms import Device, Finding, Platform, Survey
from opforge.platforms.tools import ToolFailure, banner

_T = TypeVar("_T")


@dataclass(frozen=True)
class PlatformReport:
    name: str
    survey: Survey
    findings: Sequence[Finding]
    why_no_toolchain: str | None

    @property
    def why_unusable(self) -> str | None:
        """Why kernels cannot be both built and run here."""
        error = next((each.summary for each in self.findings if each.severity == "error"), None)
        no_device = None if self.survey.devices else "no device was found"
        return error or self.why_no_toolchain or no_device


@dataclass(frozen=True)
class Report:
    platforms: Sequence[PlatformReport]
    frameworks: Mapping[str, str]
    findings: Sequence[Finding]
    """Those that belong to no one platform."""


def examine() -> Report:
    """Every tool is asked at once, so that several which hang cost one wait."""
    known = list(platforms.known().values())
    torch = doctor_frameworks.torch_build()
    checkups = [_Checkup(platform) for platform in known]
    with ThreadPoolExecutor(2 * len(known)) as pool:
        steps = [pool.submit(step) for each in checkups for step in (each.sdk, each.hardware)]
        versions = doctor_frameworks.installed_versions(torch)
        for step in steps:
            step.result()
    broken = [
        Finding(
            "warning",
            "platform-not-loaded",
            f"the platform {name} did not load: {reason}",
            "repair or remove the package that adds it",
        )
        for name, reason in platforms.broken().items()
    ]
    reports = [each.report(torch, versions) for each in checkups]
    return Report(reports, versions, [*_cache(), *doctor_frameworks.conflicts(versions), *broken])


def _cache() -> Iterator[Finding]:
    if mount := noexec_mount(cache_root()):
        summary = f"kernels built in {cache_root()} cannot load: {mount} is mounted noexec"
        fix = "set OPFORGE_CACHE_DIR to a folder on another file system"
        yield Finding("error", "cache-noexec", summary, fix)


class _Checkup:
    """One platform. Whatever goes wrong in asking about it is a finding."""

    def __init__(self, platform: Platform) -> None:
        self.platform = platform
        self.survey = Survey()
        self.devices: Sequence[Device] | None = None
        self.why_no_toolchain: str | None = None
        self.failures: list[Finding] = []

    def sdk(self) -> None:
        platform = self.platform
        home = self._try(platform.home)
        toolchain = self._try(self._toolchain)
        version = self._try(lambda: platform.version(home))
        self.survey = Survey(home, version, toolchain)
        if toolchain:
            self._try(lambda: banner(toolchain.compiler))
            self._try(lambda: banner(toolchain.host_compiler))

    def hardware(self) -> None:
        fix = "run it yourself; if it fails there too, reload or reinstall the driver"
        self.devices = self._try(self.platform.devices, fix)

    def report(self, torch: Any, versions: Mapping[str, str]) -> PlatformReport:
        platform = self.platform
        driven = torch is not None and self._try(lambda: platform.drives(torch))
        survey = self.survey._replace(devices=self.devices or (), torch=torch if driven else None)
        own = self._try(lambda: list(platform.findings(survey))) or []
        if torch:
            theirs = doctor_frameworks.findings(platform, survey, versions)
            own += self._try(lambda: list(theirs)) or []
        findings = [*sorted(set(self.failures)), *self._sdk_gaps(survey), *own]
        return PlatformReport(platform.name, survey, findings, self.why_no_toolchain)

    def _toolchain(self) -> platforms.Toolchain | None:
        try:
            return self.platform.toolchain()
        except Unavailable as reason:
            self.why_no_toolchain = str(reason)
            return None

    def _try(self, step: Callable[[], _T], fix: str = "reinstall it, or name another") -> _T | None:
        try:
            return step()
        except ToolFailure as failure:
            self.failures.append(Finding("error", "tool-failed", str(failure), fix))
        except Unavailable as reason:
            fix = "correct or unset that variable"
            self.failures.append(Finding("error", "wrong-setting", str(reason), fix))
        except Exception as error:  # Another package's platform may raise anything.
            summary = f"its module raised {type(error).__name__}: {error}"
            self.failures.append(Finding("error", "platform-failed", summary, "report it"))
        return None

    def _sdk_gaps(self, survey: Survey) -> Iterator[Finding]:
        reason = self.why_no_toolchain
        if reason and (survey.home or survey.devices):
            summary, _, fix = reason.partition("; ")
            summary += ", so only prebuilt kernels can run"
            fix = fix or "install the whole SDK, with its compiler"
            yield Finding("warning", "no-compiler", summary, fix)
        if survey.home and self.devices is not None and not self.devices:
            yield Finding(
                "warning",
                "sdk-without-device",
                f"there is an SDK at {survey.home} but no device, so its kernels cannot run here",
                "to run them, install the driver or pass the device into this container",
            )
