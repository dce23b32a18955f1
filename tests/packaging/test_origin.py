"""A new project names opforge by where it came from, and never by name alone."""

import json

import pytest

from opforge import toml
from opforge.cli.scaffold import TEMPLATES
from opforge.packaging import origin
from support import REPOSITORY, write

GIT = {"url": "https://example.invalid/o.git", "vcs_info": {"vcs": "git", "commit_id": "abc1"}}


def requirements(text):
    document = toml.loads(text)
    return document["build-system"]["requires"], document["project"]["dependencies"]


def test_a_scaffold_points_at_this_checkout(scaffold):
    text = (scaffold / "pyproject.toml").read_text()
    assert requirements(text) == ([f"opforge @ {REPOSITORY.as_uri()}"], [])


@pytest.mark.parametrize(
    ("record", "url", "public"),
    [
        ({"url": "file:///my%20files/o.whl"}, "file:///my%20files/o.whl", False),
        ({**GIT, "url": "file:///repo"}, "git+file:///repo@abc1", False),
        (
            {**GIT, "url": "file:///my clone/é#1@a"},
            "git+file:///my%20clone/%C3%A9%231%40a@abc1",
            False,
        ),
        ({**GIT, "subdirectory": "a b"}, f"git+{GIT['url']}@abc1#subdirectory=a%20b", True),
        (GIT, "git+https://example.invalid/o.git@abc1", True),
        ({**GIT, "subdirectory": "a"}, f"git+{GIT['url']}@abc1#subdirectory=a", True),
        ({}, None, False),
    ],
)
def test_only_a_url_that_others_can_reach_becomes_a_dependency(
    tmp_path, monkeypatch, record, url, public
):
    write(tmp_path, {"opforge-0.1.0.dist-info/direct_url.json": json.dumps(record)})
    monkeypatch.setattr(origin, "_PACKAGE", tmp_path / "opforge")

    text = origin.with_origin((TEMPLATES / "project/pyproject.toml.in").read_text())

    wanted = [f"opforge @ {url}"] if url else []
    assert requirements(text) == (wanted, wanted if public else [])
