#!/usr/bin/env bash
# Builds the program and the library for macOS with the toolchain from fetch-toolchain.sh, and checks that every
# undefined symbol belongs to a library that Homebrew provides.
set -euo pipefail
cd "$(dirname "$0")/../.."

cmake --preset release -B build/macos --toolchain "$PWD/tests/macos/toolchain.cmake" -DRUNNEL_WERROR=ON
cmake --build build/macos

library_symbols='_(curl_|el_|history|iconv|jpeg_|pcre2_|png_|WebP|EVP_|SHA256|CRYPTO_)'
for binary in build/macos/runnel build/macos/librunnel.dylib; do
    undefined=$(llvm-nm -m --undefined-only "$binary" | grep -v 'from libSystem')
    if grep -vE " external $library_symbols" <<< "$undefined"; then
        echo "$binary references the symbols above, which neither macOS nor a Homebrew dependency defines." >&2
        exit 1
    fi
done
