name: set-up
description: Gives a runner the Pythons, the system packages and the disk space that the tests need.

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v5
      with:
        # All go on the PATH, and the last one becomes python3.
        python-version: |
          3.10
          3.12
          3.11
    - shell: bash
      run: |
        sudo rm -rf /usr/share/dotnet /usr/local/lib/android # Each CUDA build of torch takes several GB.
        sudo apt-get update -qq
        sudo apt-get install -qq --yes --no-install-recommends libaio-dev iproute2
