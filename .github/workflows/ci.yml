# Tests every platform. On a tag such as v0.1.0, it also attaches the wheels, the archives and the .deb to a release.
name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-26]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - if: runner.os == 'Linux'
        uses: ./.github/actions/toolchain
      - run: make test

  # Binaries built on Debian 12 also run on newer distributions.
  linux-packages:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    container: debian:12
    timeout-minutes: 60
    steps:
      - run: apt-get update && apt-get install --yes --no-install-recommends bzip2 ca-certificates git make
      - uses: actions/checkout@v5
      - uses: ./.github/actions/toolchain
      - run: make deb wheel && cp build/runnel_*.deb build/dist/
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: build/dist/runnel*
          if-no-files-found: error

  macos-packages:
    runs-on: macos-26
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - run: make wheel
      - uses: actions/upload-artifact@v4
        with:
          name: macos
          path: build/dist/runnel*
          if-no-files-found: error

  windows-packages:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/toolchain
      - run: make windows windows-wheel
      - uses: actions/upload-artifact@v4
        with:
          name: windows
          path: build/dist/runnel*
          if-no-files-found: error

  test-windows:
    needs: windows-packages
    runs-on: windows-2025
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    env:
      PYTHONUTF8: "1"
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v5
        with:
          name: windows
          path: build/dist
      - run: pip install --requirement tests/requirements.lock build/dist/*.whl
      - name: Test the zip
        run: |
          python -m zipfile --extract build/dist/*.zip build/unpacked
          RUNNEL_BUILD=$(echo build/unpacked/*) pytest -q tests/platform tests/wire
      - name: Test the wheel
        run: |
          model=$(PYTHONPATH=tests python -c "from support.models import make_scripted_model; print(make_scripted_model('Hi.'), end='')")
          python tests/python/use_installed.py "$model" Hi.

  # Downloads about 22 GB, so pull requests skip this job.
  published-models:
    if: github.event_name != 'pull_request'
    runs-on: ubuntu-24.04
    timeout-minutes: 300
    steps:
      - uses: actions/checkout@v5
      - name: Free disk space for the models
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - uses: ./.github/actions/toolchain
      - run: make test-published

  release:
    if: startsWith(github.ref, 'refs/tags/')
    needs: [test, linux-packages, macos-packages, test-windows, published-models]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          gh release view "$GITHUB_REF_NAME" || gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes
          gh release upload "$GITHUB_REF_NAME" dist/* --clobber
