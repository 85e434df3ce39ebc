cmake_minimum_required(VERSION 4.4)
# macOS 26 is the first version whose C++ library has std::stop_token and floating-point std::from_chars.
set(CMAKE_OSX_DEPLOYMENT_TARGET 26.0 CACHE STRING "The oldest macOS to run on")
project(runnel VERSION 0.1.0 DESCRIPTION "Inference engine and server for Liquid AI's LFM models" LANGUAGES NONE)

option(RUNNEL_TESTS "Define the `tests` and `benchmarks` targets" OFF)
option(RUNNEL_FUZZ "With RUNNEL_TESTS, define the `fuzz` target; needs Clang" OFF)
option(RUNNEL_WERROR "Treat compiler warnings as errors" OFF)
option(RUNNEL_CUDA "Build the CUDA backend if the toolkit is installed" ON)
set(RUNNEL_CUDA_ARCHITECTURES 80 87 90 100 120 CACHE STRING "Compute capabilities to compile for, if the toolkit supports them")
set(RUNNEL_SANITIZE "" CACHE STRING "Value for -fsanitize=, such as address,undefined or thread")

include(cmake/LibraryHelpers.cmake)
include(cmake/Compiler.cmake)
include(cmake/Toolchain.cmake)
if(NOT RUNNEL_LIBRARIES) # a cross-compiler's toolchain file sets RUNNEL_LIBRARIES
    set(RUNNEL_LIBRARIES cmake/Libraries.cmake)
endif()
include(${RUNNEL_LIBRARIES})
include(cmake/Targets.cmake)
include(cmake/Embed.cmake)

if(RUNNEL_TESTS)
    enable_testing()
    find_package(GTest 1.12 REQUIRED)
    add_custom_target(tests)
    add_custom_target(benchmarks)
endif()

# Modules in dependency order: each may use only the modules listed before it.
foreach(module base formats ops tokenizer image models engine jinja grammar chat hub convert service wire batch server frontend api cli)
    add_subdirectory(src/${module})
endforeach()

if(RUNNEL_TESTS)
    add_subdirectory(tests/fuzz)
endif()

if(PROJECT_IS_TOP_LEVEL)
    include(cmake/Install.cmake)
endif()
