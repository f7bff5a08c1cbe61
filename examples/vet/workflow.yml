# Save this as .github/workflows/vet.yml, and Hotcell's directory action/ as .github/actions/hotcell-vet/.
name: Vet

# With this trigger the workflow comes from the default branch, so a fork cannot change what runs on your
# runner. It is safe only as long as no step checks out the pull request or runs its code.
on: pull_request_target

permissions:
  contents: read

concurrency:
  group: vet-${{ github.event.pull_request.number }}
  cancel-in-progress: true

jobs:
  vet:
    # A runner with KVM on which Hotcell's daemon runs, or whose HOTCELL_URL names one.
    runs-on: [self-hosted, linux, x64]
    timeout-minutes: 45
    permissions:
      contents: read
      pull-requests: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - name: Fetch both commits, and check out neither
        env:
          TOKEN: ${{ github.token }}
          BASE: ${{ github.event.pull_request.base.sha }}
          HEAD: ${{ github.event.pull_request.head.sha }}
        run: |
          login=$(printf 'x-access-token:%s' "$TOKEN" | base64 -w0)
          GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0=http.extraHeader GIT_CONFIG_VALUE_0="Authorization: Basic $login" \
            git fetch --quiet --no-tags --no-recurse-submodules --depth=1 origin "$BASE" "$HEAD"

      - id: vet
        uses: ./.github/actions/hotcell-vet
        with:
          install: npm ci
          allow: packages.example
          command: npm test

      - if: always() && steps.vet.outputs.directory
        uses: actions/upload-artifact@v4
        with:
          name: vet
          path: ${{ steps.vet.outputs.directory }}

      - name: Comment on the findings
        if: always() && steps.vet.outputs.status == '1'
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
          DIRECTORY: ${{ steps.vet.outputs.directory }}
        run: gh pr comment "$NUMBER" --repo "$GITHUB_REPOSITORY" --body-file "$DIRECTORY/comment.md"
