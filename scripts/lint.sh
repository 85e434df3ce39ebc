#!/usr/bin/env bash
# Checks the format of every file and lints it. $1 is the virtual environment; needs the `test` preset configured in build/.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=$1/bin
gcc_install_flag=$(scripts/print-gcc-install-flag.sh)

list_files() {
    git ls-files --cached --others --exclude-standard -- "$@"
}

list_files '*.c' '*.cpp' '*.cu' '*.h' | xargs clang-format-22 --dry-run --Werror

# Checks each module's unity translation unit, and reports findings in all of the files that it includes.
run-clang-tidy-22 -p build -quiet -hide-progress -j "$(nproc)" -extra-arg="$gcc_install_flag"

# The CUDA build does not compile this file.
clang-tidy-22 --quiet src/ops/cuda/absent.cpp -- -std=c++23 -Isrc -Wall -Wextra "$gcc_install_flag"

# Two types with the same name in one namespace violate the ODR: the linker silently merges their inline functions.
duplicate_types=$(list_files src/'*.h' ':!:src/jinja' ':!:src/grammar' | xargs grep -hoP '^(class|struct) \K\w+(?= [:{])' | sort | uniq -d)
if [ -n "$duplicate_types" ]; then
    echo "Defined in two headers: $duplicate_types" >&2
    exit 1
fi

# A module includes only itself and those that CMakeLists.txt lists before it.
read -ra modules <<< "$(sed -n 's/^foreach(module \(.*\))$/\1/p' CMakeLists.txt)"
allowed=runnel # the public header's directory
for module in "${modules[@]:?CMakeLists.txt lists no modules}"; do
    allowed+="|$module"
    if grep -rnP "^#include \"(?!($allowed)/)\w+/" "src/$module" >&2; then
        echo "src/$module includes a higher-level module" >&2
        exit 1
    fi
done

# A header and its source file count as one node. tsort fails if the graph has a cycle.
git grep --untracked -oP '^#include "\Kengine/[\w/]+' -- src/engine | sed -E 's|^src/([^.]+)\.\w+:|\1 |' | tsort > /dev/null

scripts/check-system-headers.sh

# The tokenizer and the file readers identify special tokens; only a ChatFormat assigns them a meaning.
if git grep --untracked -nP '"[^"]*(<\||</?think>|<image>)' -- 'src/*.cpp' 'src/*.h' \
    ':!:src/chat/chat_format*' ':!:src/tokenizer' ':!:src/formats' >&2; then
    echo "Chat delimiters must be defined in a ChatFormat." >&2
    exit 1
fi

# Words from outside the standard vocabulary, also as parts of identifiers. The exceptions are a systemd key and model input.
words='(?<![a-z])(?i:folder|picture|patience|wanted|lacking|guess|mend|kit)(?i:s|es|ed|er|ing)?(?![a-z])'
words+='|[a-z](Folder|Picture|Patience|Wanted|Lacking|Guess)|(?<![a-z])(most|least)_(?!common|recent)'
if git grep --untracked -nIP "^(?!WantedBy=|.*\[A picture was left out).*($words)" -- ':!:scripts/lint.sh' ':!:CHANGELOG.md' \
    ':!:tests/requirements.lock' ':!:tests/support/models_tokenizer.py' >&2; then
    echo "Use the standard term: directory, image, timeout, requested, missing, draft, sanitize, toolchain, max_, min_." >&2
    exit 1
fi

"$tools/ruff" format --check --quiet
"$tools/ruff" check --quiet
list_files '*.py' ':!:*/test_*.py' ':!:*/conftest.py' | MYPYPATH=tests:benchmarks:python xargs "$tools/mypy" --explicit-package-bases
