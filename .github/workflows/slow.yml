name: Slow tests

on:
  schedule:
    - cron: "17 3 * * 0"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        command: [run.py slow, emulate.py --full]
    runs-on: ubuntu-latest
    container: python:3.11-bookworm # the emulators are built from Debian's packages
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v5
      - run: python3 scripts/${{ matrix.command }}
