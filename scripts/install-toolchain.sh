#!/usr/bin/env bash
# Installs GCC 16 and CMake 4.4 from conda-forge, for a Linux distribution that has older ones. Needs micromamba.
#
#   scripts/install-toolchain.sh PREFIX     the commands go into PREFIX/bin, which must precede /usr/bin on the PATH
set -euo pipefail
prefix=$(realpath -m "${1:?usage: $0 PREFIX}")
environment=$prefix/lib/runnel-toolchain
architecture=$(uname -m)

micromamba create --yes --quiet --override-channels --channel conda-forge --prefix "$environment" \
    "gxx_impl_linux-${architecture/x86_/}=16" cmake=4.4

# conda-forge's compiler would make every binary load its libraries from this environment.
sed --in-place 's/%{!static:-rpath [^}]*}//' "$environment"/lib/gcc/*/*/specs

mkdir -p "$prefix/bin"
ln --symbolic --force "$environment"/bin/{cmake,cpack,ctest} "$prefix/bin"

# With --sysroot=/ the compiler uses the distribution's C library and headers instead of conda-forge's.
for command in cc gcc c++ g++; do
    printf '#!/bin/sh\nexec "%s" --sysroot=/ "$@"\n' "$environment/bin/$architecture-conda-linux-gnu-$command" |
        install --mode 755 /dev/stdin "$prefix/bin/$command"
done
