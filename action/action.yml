name: Hotcell vet
description: Runs a pull request beside its base in microVMs, and reports what only the change does.

inputs:
  command:
    description: The shell command that runs the tests. It has no network.
    required: true
  install:
    description: The shell command that installs the dependencies.
  allow:
    description: The hosts that it may download from, one on each line.
  template:
    description: The template to run on.
    default: base
  policy:
    description: A policy file of the base, in place of .hotcell/vet.toml.
  base:
    description: The commit that you trust. The checkout must have it.
    default: ${{ github.event.pull_request.base.sha }}
  rev:
    description: The commit to judge. The checkout must have it, but must not have checked it out.
    default: ${{ github.event.pull_request.head.sha }}

outputs:
  status:
    description: 0 for a pass, 1 for findings, 2 for failed tests, and 125 if there is no verdict.
    value: ${{ steps.vet.outputs.status }}
  directory:
    description: It has comment.md, vet.sarif, report.html, receipt.json and ledger.jsonl.
    value: ${{ steps.vet.outputs.directory }}

runs:
  using: composite
  steps:
    # The inputs are passed as variables, so that none is ever part of a script.
    - id: vet
      shell: bash
      run: '"$GITHUB_ACTION_PATH/vet.sh"'
      env:
        VET_COMMAND: ${{ inputs.command }}
        VET_INSTALL: ${{ inputs.install }}
        VET_ALLOW: ${{ inputs.allow }}
        VET_TEMPLATE: ${{ inputs.template }}
        VET_POLICY: ${{ inputs.policy }}
        VET_BASE: ${{ inputs.base }}
        VET_REV: ${{ inputs.rev }}
