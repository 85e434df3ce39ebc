#!/usr/bin/env bash
# Runs clang-tidy on the files that are compiled only for Arm, Windows or macOS, with the cross-compilers' headers.
set -euo pipefail
cd "$(dirname "$0")/.."

run_clang_tidy() {
    xargs -P "$(nproc)" -I {} clang-tidy-22 --quiet {} -- -std=c++23 -Isrc -Wall -Wextra -Wno-missing-field-initializers \
        "$@"
}

# Prints an -isystem flag for each include directory of the compiler $1.
list_include_flags() {
    "$1" -xc++ -E -v /dev/null 2>&1 | sed -n '/^#include </,/^End/s/^ /-isystem/p'
}

mapfile -t headers < <(list_include_flags build/arm-toolchain/tools/bin/aarch64-conda-linux-gnu-g++ | grep -vE '/[0-9.]+/include$')
git ls-files 'src/ops/cpu/isa/neon*.cpp' | run_clang_tidy --target=aarch64-linux-gnu -march=armv8.2-a+dotprod+i8mm -nostdlibinc "${headers[@]}"

toolchain=build/windows-toolchain/tools
mapfile -t headers < <(list_include_flags $toolchain/bin/x86_64-w64-mingw32-g++ | grep -vE '/[0-9.]+/include$') # not GCC's intrinsics
git ls-files 'src/*windows*.cpp' | run_clang_tidy --target=x86_64-w64-mingw32 -nostdlibinc "${headers[@]}" -isystem $toolchain/include -D_UCRT

toolchain=build/macos-toolchain
mapfile -t headers < <(list_include_flags $toolchain/c++)
mapfile -t definitions < <($toolchain/c++ -xc++ -E -dM /dev/null | sed -n 's/^#define \(_LIBCPP\w*\) /-D\1=/p')
git ls-files 'src/*macos*.cpp' | run_clang_tidy --target=arm64-apple-macos26 -nostdlibinc "${headers[@]}" "${definitions[@]}" -isystem $toolchain/libraries/include
