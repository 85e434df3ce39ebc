#!/usr/bin/env bash
# Unpacks the zip of `make windows`, and tests it and the wheel under Wine. $1 is the virtual environment.
set -euo pipefail
cd "$(dirname "$0")/../.."
scratch=$PWD/build/wine
export WINEPREFIX=$scratch/prefix WINEDEBUG=-all WINEDLLOVERRIDES='mscoree,mshtml=' LC_ALL=C.UTF-8

rm -rf "$scratch"
"$1/bin/python" -m zipfile --extract build/dist/runnel-*-windows-x64.zip "$scratch/Zoë's files"
micromamba create --yes --override-channels --channel conda-forge --platform win-64 --prefix "$scratch/python" python=3.10
rm -r "$scratch/python/lib" # lib would shadow Lib under Wine

# Starts Wine's background processes first: if a test started them, they would keep its pipes open.
mkdir "$WINEPREFIX"
wineserver --persistent 2> /dev/null
trap 'wineserver --kill' EXIT
wine wineboot --init > /dev/null 2>&1

RUNNEL_BUILD=$(echo "$scratch/Zoë's files"/*) RUNNEL_EMULATOR=wine WINDOWS_PYTHON=$scratch/python/python.exe \
    "$1/bin/pytest" -q tests/platform tests/windows "${@:2}"
