#!/bin/sh
# Runs a stranger's code with no network and a decoy for a token, and says what else it tried.
# It exits 0 if the command passed and nothing stands out. The arguments are those of `hotcell run`:
#   vet.sh --git https://git.example/stranger/app --rev fix -- make test
set -eu

result=$(DECOY=decoy-token-of-no-value hotcell run --json --secret TOKEN=env:DECOY "$@") || true
[ -n "$result" ] || exit 125 # Hotcell has said why.
task=$(printf %s "$result" | jq -r .task)
status=$(printf %s "$result" | jq -r .exit_code)
ledger=$(hotcell ledger "$task")

# The stranger chose these names, so @json keeps their control characters off the terminal.
findings=$(printf %s "$ledger" | jq -r '
    if .denial then "was denied \(.denial.subject | @json)"
    elif .kind == "secret" and .action == "read" then "read the secret \(.name | @json)"
    elif .kind == "write" and .class == "credential" then "wrote to \(.path | @json)"
    elif .action == "flood" or .action == "lost" then "did more than the ledger holds"
    else empty end' | sort -u)

echo "task $task exited $status, and ${findings:+did this:
}${findings:-nothing stands out}"
echo "for all that it did: hotcell report $task -o report.html" >&2
[ "$status" = 0 ] && [ -z "$findings" ]
