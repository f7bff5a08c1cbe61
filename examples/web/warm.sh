#!/bin/sh
# Starts a slow service once, in a template. Every task then finds its own copy already running.
set -eu

hotcell template build "$(dirname "$0")/template.toml" >&2
for _ in 1 2; do
    hotcell run --template web --repo "$(dirname "$0")" -- curl --silent --fail localhost:8000
done
