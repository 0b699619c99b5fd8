#!/bin/sh
# Exports models by name, and checks their answers against Transformers' and timm's own. torch takes
# several gigabytes, so it gets an environment of its own. Arguments go to pytest: `-k ''` runs all.
set -eu
cd "$(dirname "$0")/.."

environment="${LOADTEST_TOOLS:-$HOME/.cache/loadtest-tools}/export"

[ -x "$environment/bin/python" ] || python3 -m venv "$environment"
"$environment/bin/python" -m pip install --quiet --no-compile --editable '.[vision,export]' \
    hypothesis pytest pytest-timeout pytest-xdist
[ $# -gt 0 ] || set -- -k 'microsoft or timm_folder'
"$environment/bin/python" -m pytest -q tests/vision/exports.py "$@"
