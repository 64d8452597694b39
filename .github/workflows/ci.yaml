name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    # The tests install Debian's packages, and make namespaces and containers of their own.
    container:
      image: golang:1.26-bookworm
      # The kubelets need a cgroup beside the container's own, which its own cgroup namespace would hide.
      options: --privileged --init --cgroupns=host
      volumes:
        - /lib/modules:/lib/modules:ro
        - /tmp # A container's own overlay can't hold the tests' overlays.
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0 # The upgrade test builds the release before.
          persist-credentials: false
      - name: Prepare the container
        run: |
          git config --system --add safe.directory '*'
          apt-get update -qq
          apt-get install -qq --no-install-recommends bzip2 kmod
          modprobe -a br_netfilter nf_tables ip_tables ip6_tables
      - uses: mamba-org/setup-micromamba@v3
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: .ci/run

  arm64:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    container: golang:1.26-bookworm
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: git config --system --add safe.directory '*'
      - run: make test-arm64
