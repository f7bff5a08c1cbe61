# The whole test suite on hardware virtualisation, and then the doctor's report of that machine.
name: KVM

# A stranger's pull request must not run as root on a machine of ours.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    # Debian 12 with /dev/kvm, Rust 1.95, and sudo without a password.
    runs-on: [self-hosted, linux, x64]
    timeout-minutes: 180
    env:
      CARGO_TARGET_DIR: ${{ github.workspace }}/target
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Refuse a runner on which the tests would be emulated
        run: test -c /dev/kvm && grep -qwE 'vmx|svm' /proc/cpuinfo
      - run: .ci/run
      - run: sudo target/checked/hotcell doctor --full --output "$RUNNER_TEMP/hotcell-doctor.json"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: doctor
          path: ${{ runner.temp }}/hotcell-doctor.json
