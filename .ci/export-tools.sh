#!/bin/sh
# An environment with the export extra. torch takes several gigabytes, so it stays out of .venv.
set -eu
cd "$(dirname "$0")/.."

environment="${LOADTEST_TOOLS:-$HOME/.cache/loadtest-tools}/export"

[ -x "$environment/bin/python" ] || python3 -m venv "$environment"
"$environment/bin/python" -m pip install --quiet --no-compile --editable '.[vision,export]' \
    hypothesis pytest pytest-timeout pytest-xdist
