#!/bin/sh
# Fetches the NVRTC that makes the embedded PTX, and that the tests compile with, into build/tools.
# It is the first release of CUDA 12, so that every driver from 525 on takes its PTX.
set -eu
version=12.0.76 # also in nvrtctest

tools=$(cd "$(dirname "$0")/../.." && pwd)/build/tools
[ -d "$tools/nvrtc-$version" ] && exit 0

mkdir -p "$tools"
draft=$(mktemp -d "$tools/nvrtc.XXXXXX")
trap 'rm -rf "$draft"' EXIT

python=python3
if ! $python -m pip --version >/dev/null 2>&1; then
	$python -m venv "$draft/venv"
	python=$draft/venv/bin/python
fi
PIP_ROOT_USER_ACTION=ignore "$python" -m pip install --quiet --disable-pip-version-check --no-compile --no-deps \
	--only-binary :all: --target "$draft/nvrtc" "nvidia-cuda-nvrtc-cu12==$version"
mv -T "$draft/nvrtc" "$tools/nvrtc-$version"
