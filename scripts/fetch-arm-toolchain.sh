#!/usr/bin/env bash
# Puts conda-forge's cross-compiler for 64-bit Arm, and a sysroot with Debian 12's arm64 libraries, into a directory.
set -euo pipefail
toolchain_directory=$(realpath -m "$1")
sysroot=$toolchain_directory/sysroot

rm -rf "$toolchain_directory"
micromamba create --yes --quiet --override-channels --channel conda-forge --prefix "$toolchain_directory/tools" \
    gxx_impl_linux-aarch64=15

# conda-forge's compiler would write a host rpath into every binary.
sed --in-place 's/%{!static:-rpath [^}]*}//' "$toolchain_directory"/tools/lib/gcc/*/*/specs

packages=(libc6-dev libboost1.81-dev libcurl4-openssl-dev libedit-dev libeigen3-dev libgmock-dev libgtest-dev libjpeg-dev
    libjs-marked libpcre2-dev libpng-dev libssl-dev libstb-dev libwebp-dev nlohmann-json3-dev)
mmdebstrap --quiet --mode=chrootless --variant=extract --architectures=arm64 --include="${packages[*]}" bookworm "$sysroot"

# Absolute symbolic links would resolve on the host.
find "$sysroot" -lname '/*' -printf '%l\0%p\0' | while read -rd '' target && read -rd '' link; do
    ln --symbolic --relative --force --no-target-directory "$sysroot$target" "$link"
done
