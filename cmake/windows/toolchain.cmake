# Cross-compiles for Windows x64 with the toolchain that `make windows` fetches. conda-forge's mingw-w64 uses the
# same C runtime as the libraries.
cmake_path(SET windows_toolchain NORMALIZE ${CMAKE_CURRENT_LIST_DIR}/../../build/windows-toolchain)
set(CMAKE_SYSTEM_NAME Windows)
set(CMAKE_SYSTEM_PROCESSOR x86_64)
set(CMAKE_CXX_COMPILER ${windows_toolchain}/tools/bin/x86_64-w64-mingw32-g++)
set(CMAKE_RC_COMPILER ${windows_toolchain}/tools/bin/x86_64-w64-mingw32-windres)
set(RUNNEL_LIBRARIES ${CMAKE_CURRENT_LIST_DIR}/Libraries.cmake)
set(RUNNEL_CUDA OFF CACHE BOOL "")

# GCC aligns the stack to only 16 bytes here, and yet spills wider vectors with moves that need more (GCC bug 54412).
set(CMAKE_CXX_FLAGS_INIT "-Wa,-muse-unaligned-vector-move -Wa,-mbig-obj")
# Links the compiler's runtime libraries statically.
set(CMAKE_EXE_LINKER_FLAGS_INIT -static)
set(CMAKE_SHARED_LINKER_FLAGS_INIT -static)
