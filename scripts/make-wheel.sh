#!/usr/bin/env bash
# Builds the wheel, with the shared system libraries bundled, and an archive of the same program that needs no Python.
#
#   scripts/make-wheel.sh TOOLS_DIRECTORY OUTPUT_DIRECTORY
set -euo pipefail
shopt -s nullglob
PATH=$(cd "$1" && pwd):$PATH
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# Prints the license files of the shared libraries that the program $1 loads.
list_license_files() {
    if [ "$(uname)" = Darwin ]; then
        otool -L "$1" | grep -o '/opt/homebrew/opt/[^/]*' | while read -r formula; do
            find "$formula/" -maxdepth 1 \( -name 'LICEN*' -o -name 'COPYING*' \)
        done
    else
        ldd "$1" | awk '$2 == "=>" { print "*/" $1 }' | xargs dpkg-query --search | sed 's|\([^:]*\):.*|/usr/share/doc/\1/copyright|'
    fi
}

export MACOSX_DEPLOYMENT_TARGET=26.0 # for the wheel's tag; CMakeLists.txt has the reason
pip wheel --no-deps --wheel-dir "$scratch/unrepaired" .
if [ "$(uname)" = Darwin ]; then
    delocate-wheel --wheel-dir "$scratch/repaired" "$scratch"/unrepaired/*.whl
else
    auditwheel repair --wheel-dir "$scratch/repaired" "$scratch"/unrepaired/*.whl
fi

wheel unpack --dest "$scratch/unpacked" "$scratch"/repaired/*.whl
package=$(echo "$scratch"/unpacked/*)
list_license_files build/wheel/runnel | sort -u | while read -r file; do
    if [ -e "$file" ]; then printf '==> %s\n\n%s\n\n' "$file" "$(cat "$file")"; fi # slim images omit some license files
done > "$package/runnel/native/licenses.txt"
mkdir -p "$2"
wheel pack --dest-dir "$2" "$package"

name=runnel-${package##*-}-$(uname | tr '[:upper:]' '[:lower:]')-$(uname -m)
mkdir "$scratch/$name"
rm -r "$package"/*.dist-info "$package"/runnel/*.py* "$package"/runnel/py.typed "$package"/runnel/native/librunnel.*
mv "$package" "$scratch/$name/lib"
ln -s lib/runnel/native/runnel "$scratch/$name/runnel"
cp -r README.md CHANGELOG.md LICENSE docs "$scratch/$name"
tar -czf "$2/$name.tar.gz" -C "$scratch" "$name"
