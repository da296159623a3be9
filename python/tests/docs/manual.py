"""Reads the README and docs/. docs/contributing.md says what is done with each kind of block."""

import re
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

_FENCED = re.compile(
    r"^(?:<!-- not run: (?P<excuse>.+) -->\n)?"
    r"(?P<indent> *)(?P<fence>`{3,}|~{3,})(?P<language>.*)\n(?P<code>(?:.*\n)*?) *(?P=fence)$",
    re.MULTILINE,
)

# What the manual names, and a test cannot have: each stands for the tiny model.
_MODELS = re.compile(r"""(?:(?:hf|s3)://[^\s"']+|/models/llama|(?<=")HuggingFaceTB/[\w.-]+)""")


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    language: str
    code: str
    excuse: str | None

    def __str__(self):
        return f"{self.page.relative_to(ROOT)}:{self.line}"

    def local(self, model):
        """Return the code with a local folder in place of each model that it names."""
        code = _MODELS.sub(str(model), self.code)
        assert self.excuse or "://" not in code, f"{self} would reach another host"
        return code


def _blocks_in(page):
    text = page.read_text()
    for m in _FENCED.finditer(text):
        code = re.sub(f"(?m)^{m['indent']}", "", m["code"])
        yield Block(page, text.count("\n", 0, m.start("code")) + 1, m["language"].strip(), code, m["excuse"])


BLOCKS = [block for page in PAGES for block in _blocks_in(page)]


def blocks(*languages):
    return [block for block in BLOCKS if block.language in languages]


def each_block(*languages):
    return pytest.mark.parametrize("block", blocks(*languages), ids=str)


def prose(page):
    return _FENCED.sub("", page.read_text())
