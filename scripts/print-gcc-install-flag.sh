#!/usr/bin/env bash
# Prints the flag with which Clang's tools use the C++ library of the g++ on the PATH.
set -euo pipefail
libgcc=$(g++ -print-libgcc-file-name)
echo "--gcc-install-dir=$(realpath "$(dirname "$libgcc")")"
