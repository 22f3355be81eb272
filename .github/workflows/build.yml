name: Build

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  distributions:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: .ci/distributions "$RUNNER_TEMP/work"
      - uses: actions/upload-artifact@v7
        with:
          name: distributions
          path: ${{ runner.temp }}/work/dist
          if-no-files-found: error

  site:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: pip install ".[docs]"
      - run: sphinx-build -W --doctree-dir build/doctrees docs build/site
      - uses: actions/upload-artifact@v7
        with:
          name: site
          path: build/site
          if-no-files-found: error
