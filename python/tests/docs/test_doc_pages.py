"""Links resolve, and no block escapes the other tests in this folder."""

import re
import subprocess
from itertools import product

import pytest
import yaml
from manual import BLOCKS, PAGES, ROOT, each_block, prose

TESTED = {"c", "console", "go", "json", "mermaid", "python", "sh", "yaml"}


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


@each_block("mermaid")
def test_each_arrow_is_an_import(block):
    command = ["go", "list", "-f", '{{.ImportPath}} {{join .Imports " "}}', "./..."]
    listed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True, timeout=120).stdout
    module = (ROOT / "go.mod").read_text().split()[1]
    packages = [line.split() for line in listed.replace(f"{module}/", "").splitlines()]
    imports = {(package, imported) for package, *others in packages for imported in others}
    rows = [[side.strip().split(" & ") for side in line.split("-->")] for line in block.code.splitlines()[1:]]
    arrows = {arrow for sources, targets in rows for arrow in product(sources, targets)}
    assert arrows
    assert arrows - imports == set()
