#!/bin/sh
# Makes the environments of the peer load generators in the folder given: several gigabytes.
set -eu
mkdir -p "$1"
cd "$1"
for name in rust aiperf guidellm; do python3 -m venv "$name-env"; done
rust-env/bin/pip install --quiet --no-deps vllm==0.35.0  # only its Rust client is used
aiperf-env/bin/pip install --quiet aiperf==0.13.0
guidellm-env/bin/pip install --quiet guidellm==0.8.1
