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
    strategy:
      fail-fast: false
      matrix:
        include:
          - {os: ubuntu-24.04, python: "3.11"}
          - {os: macos-15, python: "3.13"} # Apple silicon
    runs-on: ${{ matrix.os }}
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: smollm2-135m-${{ runner.os }}
      - run: bash .ci/run
        env:
          # The Mac runner's GPU is paravirtual, and may not run all of MLX.
          KAPITSAD_DEVICE: cpu
      - name: Test the fast kernels on Metal
        if: ${{ !cancelled() && runner.os == 'macOS' }}
        timeout-minutes: 10
        run: bash .ci/kernels
