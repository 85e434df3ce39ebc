# Defines the libs::NAME targets with headers only, so the libraries' symbols stay undefined in the program.
include_directories(SYSTEM ${macos_toolchain}/libraries/include ${macos_toolchain}/libraries/include/eigen3)
add_link_options("SHELL:-undefined dynamic_lookup")
foreach(name boost crypto curl edit eigen iconv jpeg json pcre2 png webp)
    runnel_library(${name})
endforeach()
runnel_compile_stb(/usr/include/stb)
set(RUNNEL_MARKED /usr/share/javascript/marked/marked.min.js)
