name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  quick:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15-intel, macos-15, windows-2025, windows-11-arm]
        python: ["3.13"]
        include:
          - {os: ubuntu-24.04, python: "3.11"}
          - {os: ubuntu-24.04, python: "3.14"}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Check the installed package
        env:
          PYTHONSAFEPATH: "1"
        run: |
          pip install .
          python -m xnorm | tee "$RUNNER_TEMP/check.txt"
          grep "^host: tuned kernels" "$RUNNER_TEMP/check.txt"
      - name: Run the quick tests
        # No peer is installed, and with CI set, the tests that skip for that would fail.
        run: |
          pip install -e ".[test]"
          env -u CI pytest -n auto
