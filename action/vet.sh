#!/usr/bin/env bash
# The step of the GitHub Action. No variable of the job reaches a guest, and so neither does its token.
set -euo pipefail

if ! command -v hotcell >/dev/null; then
    echo "::error::This runner has no hotcell; install it, and start its daemon"
    exit 125
fi

directory=$(mktemp -d "$RUNNER_TEMP/hotcell-vet.XXXXXX")
options=(--base="$VET_BASE" --rev="$VET_REV" --template="$VET_TEMPLATE"
    --markdown "$directory/comment.md" --sarif "$directory/vet.sarif" --html "$directory/report.html"
    --receipt "$directory/receipt.json" --ledger "$directory/ledger.jsonl" --annotations "$directory/annotations")
[ -z "$VET_INSTALL" ] || options+=(--install="$VET_INSTALL")
[ -z "$VET_POLICY" ] || options+=(--policy="$VET_POLICY")
read -rd '' -a rules <<<"$VET_ALLOW" || true
options+=("${rules[@]/#/--allow=}")

# Hotcell already keeps a stranger's text from being a workflow command. This is a second barrier.
resume=$(od -An -N16 -tx1 /dev/urandom | tr -d ' ')
echo "::stop-commands::$resume"
status=0
hotcell vet "${options[@]}" -- sh -ec "$VET_COMMAND" 2>&1 || status=$?
echo "::$resume::"

printf 'status=%s\ndirectory=%s\n' "$status" "$directory" >>"$GITHUB_OUTPUT"
if [ -s "$directory/comment.md" ]; then
    cat "$directory/annotations"
    cat "$directory/comment.md" >>"$GITHUB_STEP_SUMMARY"
fi
exit "$status"
