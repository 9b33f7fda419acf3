name: Build a release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m pip install build
      - run: python -m build
      - name: Install the wheel that has the tag's version
        run: python -m pip install "dist/ukernel-${GITHUB_REF_NAME#v}-py3-none-any.whl"
      - name: Run it outside the checkout
        run: ukernel demo
        working-directory: ${{ runner.temp }}
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/
