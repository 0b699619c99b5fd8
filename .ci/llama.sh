#!/bin/sh
# Installs the real LLM server that the tests use: llama.cpp and a small model. Safe to repeat.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
tools=${LOADTEST_TOOLS:-$HOME/.cache/loadtest-tools}
python=${PYTHON:-$root/.venv/bin/python}
mkdir -p "$tools"

if ! "$tools/llama/bin/llama-server" --version >/dev/null 2>&1; then
    if ! command -v micromamba >/dev/null; then
        echo "micromamba is needed to install llama.cpp. Install it and run this again." >&2
        exit 2
    fi
    rm -rf "$tools/llama"
    micromamba create --yes --quiet --prefix "$tools/llama" --channel conda-forge 'llama.cpp=9222=cpu*'
fi

if [ ! -f "$tools/smollm2.gguf" ]; then
    HF_HUB_DISABLE_TELEMETRY=1 "$python" "$root/.ci/make_gguf.py" "$tools/smollm2.gguf"
fi
