"""Builds the library and tierctl into the wheel."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

NATIVE = "tierstore/_native"


class NativeHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        go = find_go()
        require_c_compiler(go)
        self.scratch = tempfile.TemporaryDirectory()
        built = Path(self.scratch.name)

        # Git may be absent, or refuse a checkout that another user owns.
        flags = ["-trimpath", "-buildvcs=false", f"-ldflags=-s -w -X main.version=v{self.metadata.version}"]
        for output, *arguments in (
            ("libtierstore.so", "-buildmode=c-shared", "./cmd/libtierstore"),
            ("tierctl", "./cmd/tierctl"),
        ):
            command = [go, "build", *flags, "-o", str(built / output), *arguments]
            if subprocess.run(command, cwd=self.root, env={**os.environ, "CGO_ENABLED": "1"}).returncode:
                sys.exit(f"tierstore: `{shlex.join(command)}` failed; its output is above.")

        files = [built / "libtierstore.so", built / "tierctl", Path(self.root, "cmd/libtierstore/tierstore.h")]
        if version == "editable":
            in_tree = Path(self.root, "python", NATIVE)
            in_tree.mkdir(exist_ok=True)
            for file in files:
                (in_tree / file.name).unlink(missing_ok=True)  # a process may have it mapped
                shutil.copy(file, in_tree)
        else:
            build_data["force_include"].update({str(file): f"{NATIVE}/{file.name}" for file in files})
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_')}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()


def find_go() -> str:
    if sys.platform != "linux":
        sys.exit(f"tierstore runs only on Linux, and this is {sys.platform}.")
    go = shutil.which("go") or shutil.which("/usr/local/go/bin/go")
    if not go:
        sys.exit("Building tierstore needs Go, and there is no `go` on PATH. Install it from https://go.dev/dl.")
    return go


def require_c_compiler(go: str) -> None:
    setting = subprocess.run([go, "env", "CC"], stdout=subprocess.PIPE, text=True, check=True).stdout
    compiler = next(iter(shlex.split(setting)), "gcc")
    if not shutil.which(compiler):
        sys.exit(
            f"Building tierstore needs a C compiler, and there is no `{compiler}` on PATH. "
            "Install one (on Debian or Ubuntu: apt install gcc libc6-dev), or name it in CC."
        )
