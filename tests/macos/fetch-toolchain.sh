#!/usr/bin/env bash
# Installs zig, whose clang has macOS's headers and libc++ 22, and the libraries' headers into the directory $1.
# The headers are from Linux builds on conda-forge, in versions as new as Homebrew's.
set -euo pipefail
toolchain_directory=$(realpath -m "$1")

rm -rf "$toolchain_directory"
micromamba create --yes --no-deps --override-channels --channel conda-forge --prefix "$toolchain_directory/libraries" eigen=5 \
    libboost-headers=1.91 libcurl=8 libedit=3.1 libjpeg-turbo=3 libpng=1.6 libwebp-base=1 nlohmann_json=3.12 openssl=3 pcre2=10
python3 -m venv "$toolchain_directory/tools"
"$toolchain_directory/tools/bin/pip" install --quiet ziglang==0.17.1

# zig takes -mcpu instead of -march, and its linker does not support -exported_symbol.
cat > "$toolchain_directory/c++" << END
#!/usr/bin/env bash
set -- "\${@/#-exported_symbol/-dead_strip}"
set -- "\${@/#_runnel_*/-dead_strip}"
exec "$toolchain_directory/tools/bin/python" -m ziglang c++ -target aarch64-macos.26.0 "\${@/#-march=armv8.2-a/-mcpu=apple_m1}"
END
for tool in ar ranlib; do
    printf '#!/bin/sh\nexec "%s" -m ziglang %s "$@"\n' "$toolchain_directory/tools/bin/python" $tool > "$toolchain_directory/$tool"
done
chmod +x "$toolchain_directory"/{c++,ar,ranlib}
