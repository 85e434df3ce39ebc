#!/usr/bin/env bash
# Checks that `make run` and `make test` install all that they need, by running them on a clone of this checkout in a
# Debian 12 that has only make, git and what install-toolchain.sh installs. Needs root, debootstrap, micromamba and 12 GB,
# and so is not part of CI.
#
#   scripts/check-minimal-root.sh ROOT_DIRECTORY [ARGS for `make run`]
#
# A second run in the same directory reuses the packages that the first run installed.
set -euo pipefail
root=$(realpath "$1")
checkout=$(realpath "$(dirname "$0")/..")

[ -d "$root/usr" ] || debootstrap --variant=minbase --include=ca-certificates,make,git bookworm "$root"
[ -d "$root/runnel" ] || git clone --quiet "file://$checkout" "$root/runnel"
git -C "$root/runnel" fetch --quiet "file://$checkout" HEAD
git -C "$root/runnel" checkout --quiet FETCH_HEAD

# Stops packages from starting services in the chroot, and copies the host's DNS configuration and CA certificates.
install -m 755 /dev/stdin "$root/usr/sbin/policy-rc.d" <<< $'#!/bin/sh\nexit 101'
cp /etc/hosts /etc/resolv.conf "$root/etc/"
mkdir -p "$root/usr/local/share"
cp -r /usr/local/share/ca-certificates "$root/usr/local/share/"
install "$(command -v micromamba)" "$root/usr/local/bin/"

# The mounts are removed with the mount namespace.
unshare --mount bash -ec 'for directory in dev proc sys; do mount --rbind /$directory "$0/$directory"; done; chroot "$0" "$@"' \
    "$root" env -i LANG=C.UTF-8 HOME=/root PATH=/usr/local/bin:/usr/sbin:/usr/bin \
    SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt \
    sh -ec 'cd /runnel
        update-ca-certificates
        [ -e /usr/local/bin/g++ ] || scripts/install-toolchain.sh /usr/local
        make run ARGS="$0"
        make test' "${2:-}"
