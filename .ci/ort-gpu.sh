#!/bin/sh
# An environment with the real onnxruntime-gpu wheel and no CUDA libraries, in which ONNX Runtime
# falls back to the CPU. The tests check that the vision server refuses to serve in it.
set -eu

environment="${LOADTEST_TOOLS:-$HOME/.cache/loadtest-tools}/ort-gpu"
packages="onnxruntime-gpu>=1.32 onnx aiohttp msgspec nvidia-ml-py pillow prometheus-client"

[ "$(cat "$environment/installed" 2>/dev/null)" = "$packages" ] && exit 0
python3 -m venv --clear "$environment"
# shellcheck disable=SC2086  # one argument a package
"$environment/bin/python" -m pip install --quiet --no-compile $packages
echo "$packages" > "$environment/installed"
