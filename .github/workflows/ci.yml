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

env:
  # The Makefile takes torch from here. PyPI's build for Linux brings several GB of CUDA libraries.
  TORCH_INDEX: https://download.pytorch.org/whl/cpu

jobs:
  make:
    name: ${{ matrix.target }} (Python ${{ matrix.python }})
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11"]
        target: [lint, test, test-slow, test-newest, test-oldest]
        include:
          - { python: "3.12", target: test }
          - { python: "3.13", target: test }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - if: matrix.target == 'test-oldest'
        uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: make ${{ matrix.target }}
