name: Toolchain
description: Puts micromamba, and GCC 16 and CMake 4.4 from conda-forge, on the PATH of a Linux job.

runs:
  using: composite
  steps:
    - uses: mamba-org/setup-micromamba@v2
    - shell: bash
      run: |
        scripts/install-toolchain.sh "$RUNNER_TEMP/toolchain"
        echo "$RUNNER_TEMP/toolchain/bin" >> "$GITHUB_PATH"
