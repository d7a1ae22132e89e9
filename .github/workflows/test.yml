name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: true

jobs:
  all:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: .ci/run

  more:
    strategy:
      fail-fast: false
      matrix:
        environment: [thorough, lowest-torch, lowest-extras]
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    env:
      PIP_NO_CACHE_DIR: "1" # two builds of torch for CUDA leave little room on the disk
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make install
      - run: .venv/bin/tox run -e ${{ matrix.environment }}
