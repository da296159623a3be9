"""Runs the manual's tierctl commands, and checks the commands that cannot be run here. No shell sees them."""

import re
import shlex
from itertools import pairwise

import pytest
import torch
from manual import PAGES, ROOT, each_block, prose
from safetensors.torch import save_file

# A call of tierctl, up to any pipe, redirection or comment.
TIERCTL = re.compile(r"(?:^(?:\w+=\S+ |sudo -u \w+ )*|^go run \./cmd/|\| |<\()tierctl ([^|>)#]*)")
# These need a GPU or a running store, never end, or reach outside the test. Only their flags are parsed.
NOT_RUN = re.compile(r"^(bench|serve|stats|top)\b|://|--(socket|metrics|cache-dir)\b")


def commands(block):
    lines = block.code.replace("\\\n", "").splitlines()
    if block.language == "console":
        return [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
    return [line for line in lines if line.strip() and not line.startswith("#")]


def check_usage(run, tierctl, arguments):
    """--help comes last, so that every flag and its value is parsed first."""
    usage = run(tierctl, *arguments, "--help")
    assert arguments[0].startswith("-") or f"tierctl {arguments[0]}" in usage.partition("Usage:")[2], arguments


def check_make(words):
    targets = re.findall(r"(?m)^([\w-]+):(?!=)", (ROOT / "Makefile").read_text())
    assert {word for word in words[1:] if "=" not in word} <= set(targets), words


def check_go(words):
    packages = [ROOT / word for word in words if word.startswith("./")]
    assert all(package.is_dir() for package in packages), words
    tests = "".join(file.read_text() for package in packages for file in package.glob("*_test.go"))
    for flag, pattern in pairwise(words):
        if flag in ("-run", "-bench", "-fuzz") and pattern != "^$":
            names = re.findall(r"(?m)^func ((?:Test|Benchmark|Fuzz)\w+)", tests)
            assert any(re.search(pattern.partition("/")[0], name) for name in names), words


def check_script(words):
    assert (ROOT / words[words[0] == "python"]).is_file(), words


# Building and testing are what CI does around this test, so here only their names are checked.
CHECKS = {"make": check_make, "go": check_go, "python": check_script, ".ci/run": check_script}


@each_block("sh")
def test_commands_run(block, llama, run, tierctl, tmp_path):
    for line in commands(block):
        words = shlex.split(line, comments=True)
        if call := TIERCTL.search(line):
            arguments = shlex.split(call[1].replace("/models/llama", str(llama)))
            if block.excuse or NOT_RUN.search(call[1]):
                check_usage(run, tierctl, arguments)
            else:
                run(tierctl, *arguments, stdin=(tmp_path / "run.jsonl").read_text() if "-" in arguments else "")
        elif words[0] in CHECKS:
            CHECKS[words[0]](words)
        else:
            assert block.excuse, f"{block}: nothing tests {line!r}; put <!-- not run: WHY --> above its block"


@each_block("console")
def test_output_is_as_shown(block, run, tierctl, tmp_path):
    (line,) = commands(block)
    arguments, shown = shlex.split(TIERCTL.match(line)[1]), block.code.partition("\n")[2]
    if block.excuse:
        check_usage(run, tierctl, arguments)
        return
    shapes = {"embed_tokens.weight": [2048], "layers.0.w": [32], "layers.1.w": [32], "layers.1.experts.w": [12, 16, 32]}
    shapes |= {f"layers.0.experts.{i}.w": [size] for i, size in enumerate([512, 512, 512, 256])}
    tensors = {name: torch.zeros(shape, dtype=torch.uint8) for name, shape in shapes.items()}
    save_file(tensors, tmp_path / "moe.safetensors")
    (tmp_path / "tierstore.toml").write_text('log_stats = "10s"\n')
    assert run(tierctl, *arguments, status=2 if shown.startswith("tierctl:") else 0).startswith(shown)


@each_block("json")
def test_traces_replay(block, run, tierctl):
    if not block.excuse:
        run(tierctl, "simulate", "-", "--vram", "100%", stdin=block.code)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_text_names_real_commands_and_flags(page):
    pinned = (ROOT / "internal/pins/testdata/commands.txt").read_text()
    known = set(re.findall(r"--[\w-]+|tierctl \w+", pinned))
    spans = re.findall(r"`((?:--|tierctl )[^`]+)`", prose(page))
    assert {name for span in spans for name in re.findall(r"--[\w-]+|^tierctl [a-z]+", span)} - known == set()
