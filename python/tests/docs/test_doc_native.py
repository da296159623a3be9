"""Compiles the manual's Go and C, each block as the body of a function, and runs them."""

import json
import os
import re
from pathlib import Path

import pytest
from manual import ROOT, blocks, each_block

PRELUDES = Path(__file__).with_name("testdata")


def go_function(block, llama):
    declared = re.findall(r"(?m)^(\w[\w, ]*) :=", block.code)
    names = sorted({name for line in declared for name in line.split(", ")} - {"_"})
    # The prelude's store and model are globals, which a block may shadow.
    uses = "".join("must(err)\n" if name == "err" else f"_ = {name}\n" for name in names)
    body = f"//line {block.page}:{block.line}\n{block.local(llama)}{uses}"
    return f'func init() {{ blocks["{block}"] = func() {{\n{body}}} }}\n'


@pytest.fixture(scope="module")
def go_blocks(llama, go_build, tmp_path_factory):
    """One program for all the blocks. An overlay puts it in the module, where it may import internal packages."""
    folder = tmp_path_factory.mktemp("go")
    functions = "".join(go_function(block, llama) for block in blocks("go"))
    (folder / "main.go").write_text((PRELUDES / "prelude.go").read_text() + functions)
    overlay = {"Replace": {str(ROOT / "internal/manual/main.go"): str(folder / "main.go")}}
    (folder / "overlay.json").write_text(json.dumps(overlay))
    go_build("-overlay", folder / "overlay.json", "-o", folder / "blocks", "./internal/manual")
    return folder / "blocks"


@each_block("go")
def test_go_runs(block, go_blocks, llama, run):
    if not block.excuse:
        run(go_blocks, str(block), llama)


@each_block("c")
def test_c_runs(block, llama, run, tmp_path):
    (tmp_path / "block.h").write_text(f'#line {block.line} "{block.page}"\n{block.local(llama)}')
    library = ROOT / "python/tierstore/_native"
    includes, links = ["-I.", f"-I{ROOT}/cmd/libtierstore"], [f"-L{library}", f"-Wl,-rpath,{library}", "-ltierstore"]
    run(os.environ.get("CC", "cc"), "-Wall", "-Werror", *includes, PRELUDES / "prelude.c", *links, "-o", "block")
    if not block.excuse:
        run("./block", llama)
