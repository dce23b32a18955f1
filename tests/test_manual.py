import re
import sys
from pathlib import Path

import pytest
import torch

import opforge
from support import REPOSITORY, write
from support.docs import blocks, fences
from support.tutorial import follow_tutorial

PAGES = {REPOSITORY / "README.md", *(REPOSITORY / "docs").rglob("*.md")}


def test_the_tutorial(tmp_path, cache):
    follow_tutorial(Path(sys.executable).parent, tmp_path)


@pytest.mark.slow
def test_the_tutorials_gpu_step(tmp_path, cache, device):
    has = {"nvcc", "gpu"} if device == "cuda" else {"nvcc"}

    output = follow_tutorial(Path(sys.executable).parent, tmp_path, has=has)

    assert ("squared_relu vendor.cuda" if device == "cuda" else "squared_relu for cuda") in output


@pytest.mark.slow
def test_the_guide_to_moving_an_extension(tmp_path, cache):
    follow_tutorial(Path(sys.executable).parent, tmp_path, "docs/porting.md")


def test_the_readmes_example():
    exec(blocks("README.md", "python")[0], {})


def test_the_example_of_the_concepts(capsys):
    exec(blocks("docs/concepts.md", "python")[0], {})

    assert capsys.readouterr().out == blocks("docs/concepts.md", "text")[0]


def test_the_contract_and_kernel_in_the_reference_pages_work_together(scaffold):
    for page in ("docs/operators.md", "docs/kernels.md"):
        write(scaffold, {info[1]: text for info, text in fences(page) if info[1:]})
    x = torch.randn(3, 37, requires_grad=True)

    with opforge.policy(strict=True):
        result = opforge.load(scaffold).row_norm(x, squared=True)
    result.sum().backward()

    torch.testing.assert_close(result, x.square().sum(-1))
    torch.testing.assert_close(x.grad, 2 * x)


def test_the_build_settings_example(scaffold):
    from opforge.project.model import open_project

    (scaffold / "pyproject.toml").write_text(blocks("docs/building.md", "toml")[0])

    assert open_project(scaffold).settings.build.on("cuda").archs == ("sm_80", "sm_90")


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def test_every_link_leads_somewhere_and_every_page_is_linked():
    targets = {
        (page.parent / link).resolve()
        for page in PAGES
        for link in re.findall(r"\]\((?!http)([^)#\s]+)[^)]*\)", prose(page))
    }

    assert {target for target in targets if not target.exists()} == set()
    assert PAGES - targets <= {REPOSITORY / "README.md"}


def anchors(page):
    """As GitHub makes them of headings: lower case, no punctuation, and a hyphen for each space."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_to_a_heading_finds_it():
    links = [
        (page, target, anchor)
        for page in PAGES
        for target, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#([^)]*)\)", prose(page))
    ]

    assert links
    assert [
        f"{page.name}: {target}#{anchor}"
        for page, target, anchor in links
        if anchor not in anchors(page.parent / target if target else page)
    ] == []
