name: macOS

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        # Metal 3 and Metal 4.
        os: [macos-15, macos-26]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - run: uv sync
      - name: Install the Metal toolchain
        run: |
          xcrun -sdk macosx metal --version || xcodebuild -downloadComponent MetalToolchain
          xcrun -sdk macosx metal --version
      - name: Compile every kernel with Apple's compiler
        run: uv run pytest tests/ops/test_sources.py
      - name: Show each kernel's verdict on this runner
        if: ${{ !cancelled() }}
        run: uv run m3 doctor
      - name: Run the tests
        if: ${{ !cancelled() }}
        run: uv run pytest
