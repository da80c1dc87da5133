name: check

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2  # for the S3 server
      - name: Install Fashion-MNIST
        run: sudo apt-get update -qq && sudo apt-get install -y -qq dataset-fashion-mnist
      - name: Allow user namespaces, without which the sealed tests would be skipped
        run: |
          sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
          tools/sealed.sh true
      - run: tools/check.sh -q
