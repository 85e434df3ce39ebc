#!/usr/bin/env bash
# Writes BUILD_DIRECTORY/gpu-bundle.tar.xz: the built programs, their shared libraries other than glibc, the Python
# packages of the acceptance suites, and check-on-gpu.sh. Run it after `make test`.
#
#   scripts/make-gpu-bundle.sh PYTHON_VERSION [BUILD_DIRECTORY]     the GPU host's version, such as 3.12
set -euo pipefail
cd "$(dirname "$0")/.."
python_version=${1:?expected the Python version of the GPU host, such as 3.12}
build_directory=${2:-build}

staging_directory=$(mktemp -d)
trap 'rm -rf "$staging_directory"' EXIT
bundle=$staging_directory/gpu-bundle
mkdir -p "$bundle/bin" "$bundle/lib"

install --strip "$build_directory/runnel" "$build_directory/bin/ops_test" "$bundle/bin"
ldd "$bundle"/bin/* | grep -oP '=> \K/\S+' | grep -vP '/lib(c|m|dl|rt|pthread|resolv)\.so' | sort -u |
    xargs cp --dereference --target-directory "$bundle/lib"
.venv/bin/uv pip install --quiet --target "$bundle/python" --python-version "$python_version" \
    --constraint tests/requirements.lock gguf jsonschema
rm -r "$bundle"/python/numpy*
cp scripts/check-on-gpu.sh "$bundle"

tar --create --xz --file "$build_directory/gpu-bundle.tar.xz" --directory "$staging_directory" gpu-bundle
du -h "$build_directory/gpu-bundle.tar.xz"
