# Enables C++, and checks the compiler's version.
if(CMAKE_HOST_WIN32)
    message(FATAL_ERROR "Runnel is not compiled on Windows. Use a release's wheel or zip, or run `make windows` on "
                        "Linux or in WSL; see docs/installing.md.")
endif()

if(CMAKE_HOST_APPLE AND NOT DEFINED ENV{CXX}) # Xcode's Clang is too old, and Homebrew does not put its Clang on the PATH
    find_program(CMAKE_CXX_COMPILER clang++ HINTS /opt/homebrew/opt/llvm/bin)
endif()
enable_language(CXX)

# The cross-compilers for Windows and Arm are GCC 15; CONTRIBUTING.md lists the features they do not support.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    set(min_compiler_version 16)
    if(CMAKE_CROSSCOMPILING)
        set(min_compiler_version 15)
    endif()
elseif(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
    set(min_compiler_version 22)
endif()
if(NOT min_compiler_version OR CMAKE_CXX_COMPILER_VERSION VERSION_LESS min_compiler_version)
    message(FATAL_ERROR "Runnel requires GCC 16 or Clang 22, but ${CMAKE_CXX_COMPILER} is ${CMAKE_CXX_COMPILER_ID} "
                        "${CMAKE_CXX_COMPILER_VERSION}. Set CXX and remove ${CMAKE_BINARY_DIR}; docs/installing.md "
                        "says where to get a compiler.")
endif()

if(WIN32)
    enable_language(RC)
endif()
