# Defines the targets libs::NAME from the Windows toolchain. Its DLLs were built with MSVC, so only C libraries are
# linked, and C++ libraries are header-only.
set(prefix ${windows_toolchain}/libraries/Library)
include_directories(SYSTEM ${prefix}/include ${windows_toolchain}/tools/include ${windows_toolchain}/tools/include/eigen3)
add_compile_definitions(_WIN32_WINNT=0x0A00 WIN32_LEAN_AND_MEAN NOGDI)

runnel_library(boost ws2_32 mswsock)
runnel_library(crypto ${prefix}/lib/libcrypto.lib)
runnel_library(curl ${prefix}/lib/libcurl.lib)
runnel_library(eigen)
runnel_library(iconv ${prefix}/lib/iconv.lib)
runnel_library(jpeg ${prefix}/lib/jpeg.lib)
runnel_library(json)
runnel_library(pcre2 ${prefix}/lib/pcre2-8.lib)
runnel_library(png ${prefix}/lib/libpng16.lib)
runnel_library(webp ${prefix}/lib/libwebpdemux.lib ${prefix}/lib/libwebp.lib)
runnel_compile_stb(/usr/include/stb)
set(RUNNEL_MARKED /usr/share/javascript/marked/marked.min.js)

# These DLLs, which include transitive dependencies, are copied to the program's directory.
set(bundled_dlls charset iconv jpeg8 libcrypto-3-x64 libcurl libpng16 libsharpyuv libssh2 libwebp libwebpdemux pcre2-8
    vcruntime140 zlib)
list(TRANSFORM bundled_dlls REPLACE .+ ${prefix}/bin/\\0.dll)
file(COPY ${bundled_dlls} DESTINATION ${PROJECT_BINARY_DIR})
