#!/usr/bin/env bash
# Installs conda-forge's Windows cross-compiler and Windows builds of the libraries into the directory $1.
set -euo pipefail
toolchain_directory=$(realpath -m "$1")

if ! command -v micromamba > /dev/null; then
    echo "$0: this needs micromamba; see https://mamba.readthedocs.io" >&2
    exit 1
fi

create_environment() {
    micromamba create --yes --override-channels --channel conda-forge --prefix "$toolchain_directory/$1" "${@:2}"
}

rm -rf "$toolchain_directory"
create_environment tools gxx_impl_win-64=15 eigen=5 libboost-headers=1.90 nlohmann_json=3.12
# From 8.21 on, libcurl depends on 35 MB of ICU.
create_environment libraries --platform win-64 libcurl=8.18 libiconv=1 libjpeg-turbo=3 libpng=1.6 \
    libwebp-base=1 openssl=3 pcre2=10

# Collects the licenses of the redistributed packages.
for record in "$toolchain_directory"/libraries/conda-meta/*.json "$toolchain_directory"/tools/conda-meta/{eigen,nlohmann_json,*winpthreads}-*.json; do
    package=$(sed -n 's/^ *"extracted_package_dir": "\(.*\)",$/\1/p' "$record")
    if [ -d "$package/info/licenses" ]; then
        mkdir -p "$toolchain_directory/licenses"
        cp -r "$package/info/licenses" "$toolchain_directory/licenses/$(basename "$record" .json)"
    fi
done
