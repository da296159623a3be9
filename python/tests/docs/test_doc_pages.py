"""Links resolve, and no block escapes the other tests in this folder."""

import re

import pytest
import yaml
from manual import BLOCKS, PAGES, ROOT, each_block, prose

TESTED = {"c", "console", "go", "json", "python", "sh", "yaml"}


def links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    readme, *others = PAGES
    assert set(others) - {ROOT / link for link in links(readme)} == set()


def test_every_block_is_tested_or_says_why_not():
    assert {block.language for block in BLOCKS} >= TESTED
    assert [str(block) for block in BLOCKS if block.language not in TESTED and not block.excuse] == []


@each_block("yaml")
def test_yaml_parses(block):
    assert isinstance(yaml.safe_load(block.code), dict)
