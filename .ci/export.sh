#!/bin/sh
# Exports models by name, and checks their answers against Transformers' and timm's own. Run
# .ci/export-tools.sh first. Arguments go to pytest: `-k ''` runs all.
set -eu
cd "$(dirname "$0")/.."

[ $# -gt 0 ] || set -- -k microsoft
"${LOADTEST_TOOLS:-$HOME/.cache/loadtest-tools}/export/bin/python" -m pytest -q tests/vision/exports.py "$@"
