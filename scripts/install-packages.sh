#!/usr/bin/env bash
# Installs the missing packages of the named groups, such as build and test, on Debian, Ubuntu or macOS.
# On Linux it installs neither GCC nor CMake; install-toolchain.sh does.
set -euo pipefail

if [ "$(uname)" = Darwin ]; then
    exec "$(dirname "$0")/install-homebrew-packages.sh" "$@"
fi

if ! command -v apt-get > /dev/null; then
    echo "apt-get not found; see $0 for the packages that '$*' needs." >&2
    exit 0
fi

run_as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

is_installed() {
    [ "$(dpkg-query --show --showformat '${db:Status-Status}' "$1" 2> /dev/null)" = installed ]
}

# "a|b" selects the first alternative that the distribution provides; a trailing "|" makes the entry optional.
required=()
for group; do
    case $group in
        build) required+=(binutils libc6-dev ninja-build pkg-config ca-certificates 'libboost1.81-dev|libboost-dev'
                        libcurl4-openssl-dev libedit-dev libeigen3-dev libjpeg-dev libjs-marked libpcre2-dev
                        libpng-dev libssl-dev libstb-dev libwebp-dev nlohmann-json3-dev) ;;
        test) required+=(libgtest-dev libgmock-dev libbenchmark-dev 'libboost-context1.81-dev|libboost-context-dev' ccache
                       openssl qemu-user 'chromium|' 'chromium-driver|' 'fish|' 'zsh|') ;;
        deb) required+=(dpkg-dev file) ;;
        deploy) required+=(haproxy 'promtool|prometheus' systemd) ;;
        python) required+=(python3 python3-venv) ;;
        arm) required+=(mmdebstrap ninja-build pkg-config qemu-user) ;;
        cross) required+=(ninja-build libjs-marked libstb-dev) ;;
        macos) required+=(llvm) ;;
        wine) required+=(wine wine64) ;;
        minimal-root) required+=(debootstrap git) ;;
        sanitize) required+=(clang-22 libclang-rt-22-dev) ;;
        lint) required+=(git clang-format-22 clang-tidy-22) ;;
        *) echo "$0: unknown group '$group'" >&2; exit 2 ;;
    esac
done

missing=()
for entry in "${required[@]}"; do
    for name in ${entry//|/ }; do
        if is_installed "$name"; then continue 2; fi
    done
    missing+=("$entry")
done
[ ${#missing[@]} -gt 0 ] || exit 0

run_as_root apt-get update -qq
selected=()
for entry in "${missing[@]}"; do
    for name in ${entry//|/ }; do
        if [[ $(LC_ALL=C apt-cache policy "$name") == *'Candidate: '[0-9]* ]]; then
            selected+=("$name")
            continue 2
        fi
    done
    if [[ $entry != *'|' ]]; then
        echo "$0: this distribution has no package $entry" >&2
        exit 1
    fi
done
[ ${#selected[@]} -gt 0 ] || exit 0
echo "Installing ${selected[*]}"
run_as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "${selected[@]}" > /dev/null
