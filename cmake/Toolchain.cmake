set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF) # no C++ modules are used, and scanning disables unity builds
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# The program and the shared library link the same objects. Hidden symbols keep calls among them direct.
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Wno-missing-field-initializers)
if(RUNNEL_WERROR)
    add_compile_options(-Werror)
endif()

# A row's result must not depend on the code path it takes, so only explicit fused multiply-adds may fuse.
add_compile_options(-ffp-contract=off)

if(RUNNEL_SANITIZE)
    add_compile_options(-fsanitize=${RUNNEL_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
    add_link_options(-fsanitize=${RUNNEL_SANITIZE})
endif()

# Distributions have an older libstdc++ than GCC 16's, so each binary contains its own copy and exports none of it.
# Sanitizers intercept functions of the shared libraries.
if(LINUX AND NOT RUNNEL_SANITIZE)
    add_link_options(-static-libstdc++ -static-libgcc LINKER:--exclude-libs,ALL)
endif()

# Clang looks for libstdc++ only under /usr, so this flag selects that of the g++ on the PATH.
if(LINUX AND CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
    execute_process(COMMAND ${CMAKE_CURRENT_LIST_DIR}/../scripts/print-gcc-install-flag.sh
        OUTPUT_VARIABLE gcc_install_flag OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
    string(APPEND CMAKE_CXX_FLAGS " ${gcc_install_flag}")
endif()

find_program(RUNNEL_CCACHE ccache)
if(RUNNEL_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
    set(CMAKE_CXX_COMPILER_LAUNCHER ${RUNNEL_CCACHE})
endif()
