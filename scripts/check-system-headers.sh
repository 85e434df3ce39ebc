#!/usr/bin/env bash
# Fails if a source file outside src/base/os uses operating system headers or calls directly.
set -euo pipefail
cd "$(dirname "$0")/.."

search_sources() {
    git grep --untracked -nP "$@" -- include 'src/*.cpp' 'src/*.cu' 'src/*.h' ':!:src/base/os/*.cpp' ':!:src/base/os/*/*' >&2
}

standard='[a-z_]+|stddef\.h|stdint\.h'
intrinsics='(immintrin|arm_neon)\.h'
libraries='(boost|curl|Eigen|nlohmann|openssl|webp)/.+'
libraries+='|(cublasLt|cuda\w*|histedit|iconv|jerror|jpeglib|pcre2|png|stb_image)\.h'
project_headers="($(basename -a src/*/ | paste -sd '|')|runnel)/(?!os/\w+/).+|\w+\.inc"
if search_sources "^\s*#\s*include\s*+(?!<($standard|$intrinsics|$libraries)>|\"($project_headers)\")"; then
    echo "Only src/base/os may include system headers. Add the headers of a new library to the list in $0." >&2
    exit 1
fi

# Standard headers also declare much of POSIX, so this checks for the most common POSIX names.
if search_sources '\b(getenv|sigaction|fileno|fdopen|popen|setenv|realpath|strn?casecmp|memmem|newlocale|(gm|local)time_r|pthread_\w+)\(|\bssize_t\b|\bSIG(PIPE|HUP|KILL|XFSZ)\b|"/(dev|proc|sys)/'; then
    echo "Only src/base/os may use POSIX APIs." >&2
    exit 1
fi
