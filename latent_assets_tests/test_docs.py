"""The manual leads only to pages, headings and modules that exist."""

import re

import pytest

from latent_assets_tests.datasets import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_has_a_target(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", ["development.md", "one-image.md"])
def test_every_module_that_a_guide_to_the_code_names_exists(page):
    roots = [REPOSITORY / name for name in ("", "latent_assets", "latent_assets_tests")]
    modules = re.findall(r"`(\w+/[\w/]+\.py)`", (REPOSITORY / "docs" / page).read_text())
    assert modules
    assert [name for name in modules if not any((root / name).exists() for root in roots)] == []
