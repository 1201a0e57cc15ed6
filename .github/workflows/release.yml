name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    name: ${{ matrix.cpu }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - { cpu: x86_64, runner: ubuntu-24.04 }
          - { cpu: aarch64, runner: ubuntu-24.04-arm }
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: scripts/release
        env:
          QUACK_AOT_ARCHS: all
      - uses: actions/upload-artifact@v6
        with:
          name: wheel-${{ matrix.cpu }}
          path: dist/*.whl
          if-no-files-found: error
      - uses: actions/upload-artifact@v6
        if: matrix.cpu == 'x86_64'
        with:
          name: sdist
          path: dist/*.tar.gz
          if-no-files-found: error
