#!/usr/bin/env bash
# The macOS implementation of install-packages.sh.
set -euo pipefail

if ! command -v brew > /dev/null; then
    echo "$0: this needs Homebrew; see https://brew.sh" >&2
    exit 1
fi

required_formulae=
for group; do
    case $group in
        build) required_formulae+=" llvm cmake ninja pkgconf boost eigen jpeg-turbo libedit libpng nlohmann-json openssl@3 pcre2 webp" ;;
        test) required_formulae+=" googletest google-benchmark ccache" ;;
        python) required_formulae+=" python" ;;
        *) echo "$0: the group '$group' is only for Linux" >&2; exit 2 ;;
    esac
done

for formula in $required_formulae; do
    brew list --versions "$formula" > /dev/null || brew install "$formula"
done
