name: checks

on:
  push:
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  push:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/set-up
      - run: .ci/run

  weekly:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 240
    strategy:
      fail-fast: false
      matrix:
        command:
          - launch/test.sh --all --part 1/3
          - launch/test.sh --all --part 2/3
          - launch/test.sh --all --part 3/3
          - launch/test.sh --all --second-device -m second_device
          - launch/test.sh --all -k test_random_ --hypothesis-profile medium
          - nox --sessions tests -- --all -m feature
          - nox --sessions releases
          - nox --sessions frameworks
          - nox --sessions newest
          - nox --sessions 'torch(2.6)' 'torch(2.7)' 'torch(2.8)'
          - nox --sessions 'torch(2.9)' 'torch(2.10)' 'torch(2.11)'
          - nox --sessions 'torch(2.12)' 'torch(2.14)'
          - nox --sessions 'torch(2.15)' 'torch(2.16)'
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/set-up
      - run: |
          source launch/environment.sh
          prepare requirements-test.txt
          ${{ matrix.command }}
