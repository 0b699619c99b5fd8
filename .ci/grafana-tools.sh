#!/bin/sh
# Installs what checks grafana/: Grafana's schema, TypeScript and Docker Compose. Safe to repeat.
# Prometheus and promtool come from Debian's `prometheus` package.
set -eu
tools=${LOADTEST_TOOLS:-$HOME/.cache/loadtest-tools}
schema=13.2.3 typescript=7.1.2 compose=5.5.1
mkdir -p "$tools"

need() {
    if ! command -v "$1" >/dev/null; then
        echo "$1 is needed to install $2. Install it and run this again." >&2
        exit 2
    fi
}

has_package() {
    grep -qsF "\"version\": \"$2\"" "$tools/grafana-schema/node_modules/$1/package.json"
}

if ! has_package @grafana/schema $schema || ! has_package typescript $typescript; then
    need npm "Grafana's schema"
    npm install --prefix "$tools/grafana-schema" --save-exact --no-package-lock --ignore-scripts \
        --no-audit --no-fund --loglevel error "@grafana/schema@$schema" "typescript@$typescript"
fi

# This build reports its version as "dev", so the package record is what tells.
if ! ls "$tools/compose/conda-meta/docker-compose-$compose-"*.json >/dev/null 2>&1; then
    need micromamba "Docker Compose"
    rm -rf "$tools/compose"
    micromamba create --yes --quiet --prefix "$tools/compose" --channel conda-forge "docker-compose=$compose"
fi
