# shellcheck shell=bash
# Comes before each script. What a script prints is the message of its failure.
set -euo pipefail
export LC_ALL=C GIT_TERMINAL_PROMPT=0 GIT_NO_REPLACE_OBJECTS=1

fail() {
    printf '%s\n' "$*"
    exit 1
}

git() {
    command git -c core.hooksPath=/dev/null -c core.fsmonitor=false -c core.commitGraph=false \
        -c core.logAllRefUpdates=false -c gc.auto=0 -c maintenance.auto=false "$@"
}
