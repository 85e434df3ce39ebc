# Cross-compiles for Linux on 64-bit Arm with the compiler and the sysroot that `make arm` fetches.
cmake_path(SET arm_toolchain NORMALIZE ${CMAKE_CURRENT_LIST_DIR}/../../build/arm-toolchain)
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_CXX_COMPILER ${arm_toolchain}/tools/bin/aarch64-conda-linux-gnu-g++)
set(CMAKE_SYSROOT ${arm_toolchain}/sysroot)
set(CMAKE_LIBRARY_ARCHITECTURE aarch64-linux-gnu)
set(RUNNEL_CUDA OFF CACHE BOOL "")

set(CMAKE_FIND_ROOT_PATH_MODE_PROGRAM NEVER)
set(CMAKE_FIND_ROOT_PATH_MODE_INCLUDE ONLY)
set(CMAKE_FIND_ROOT_PATH_MODE_LIBRARY ONLY)
set(CMAKE_FIND_ROOT_PATH_MODE_PACKAGE ONLY)

set(library_directory ${CMAKE_SYSROOT}/usr/lib/${CMAKE_LIBRARY_ARCHITECTURE})
set(ENV{PKG_CONFIG_SYSROOT_DIR} ${CMAKE_SYSROOT})
set(ENV{PKG_CONFIG_LIBDIR} ${library_directory}/pkgconfig:${CMAKE_SYSROOT}/usr/share/pkgconfig)

# This compiler does not search Debian's multiarch directories. -Wpsabi notes changes since GCC 10.
set(CMAKE_CXX_FLAGS_INIT "-idirafter ${CMAKE_SYSROOT}/usr/include/${CMAKE_LIBRARY_ARCHITECTURE} -B ${library_directory} -Wno-psabi")
set(CMAKE_EXE_LINKER_FLAGS_INIT "-Wl,-rpath-link,${library_directory}:${CMAKE_SYSROOT}/lib/${CMAKE_LIBRARY_ARCHITECTURE}")
set(CMAKE_SHARED_LINKER_FLAGS_INIT ${CMAKE_EXE_LINKER_FLAGS_INIT})
