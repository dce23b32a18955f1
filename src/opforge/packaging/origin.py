"""Points a new project at the opforge that made it.

opforge is on no index, so asking for it by name could install a stranger's package.
"""

import json
from importlib.metadata import Distribution, distributions
from pathlib import Path
from urllib.parse import quote, urlsplit

_PACKAGE = Path(__file__).resolve().parents[1]


def with_origin(pyproject: str) -> str:
    """Fill in the empty `requires` and `dependencies` of a new project's pyproject.toml."""
    if (url := _origin_url(_PACKAGE)) is None:
        return pyproject
    requirement = json.dumps(f"opforge @ {url}", ensure_ascii=False)
    pyproject = pyproject.replace("requires = []", f"requires = [{requirement}]")
    if urlsplit(url).scheme.endswith("file"):
        return pyproject  # A wheel that depends on a path here installs nowhere else.
    return pyproject.replace("dependencies = []", f"dependencies = [{requirement}]")


def _origin_url(package: Path) -> str | None:
    """Where this copy of opforge can be had again, if that is known."""
    if package.parent.name == "src" and (package.parents[1] / "pyproject.toml").is_file():
        return package.parents[1].as_uri()
    installed = distributions(name="opforge", path=[str(package.parent)])
    return next(filter(None, map(_direct_url, installed)), None)


def _direct_url(distribution: Distribution) -> str | None:
    """Installers record it as PEP 610 says."""
    try:
        record = json.loads(distribution.read_text("direct_url.json") or "")
        # pip leaves a local repository's path unescaped.
        local = record["url"].startswith("file:")
        url: str = quote(record["url"], safe="%/:+~" if local else "%/:+~@?#&=;,![]$'()*")
        if vcs := record.get("vcs_info"):
            url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
        inner = record.get("subdirectory")
        return f"{url}#subdirectory={quote(inner)}" if inner else url
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
