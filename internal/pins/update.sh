#!/bin/sh
# Rewrites every pin from the code. PYTHON names an interpreter that has python/tests/requirements.txt.
set -eu
cd "$(dirname "$0")/../.."
export UPDATE_PINS=1
go test -count=1 -run '^TestPinned' ./internal/pins ./cmd/tierctl
"${PYTHON:-.venvs/newest/bin/python}" -m pytest -q python/tests/test_pins.py
