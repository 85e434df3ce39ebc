# Emulates the CUDA driver and cuBLASLt: with build/emulated-gpu in LD_LIBRARY_PATH, any of the project's programs runs
# the real kernel sources on the host.
find_package(Boost 1.81 REQUIRED CONFIG COMPONENTS context)

file(GLOB sources CONFIGURE_DEPENDS emulator/*.cpp)
add_library(emulated_gpu SHARED EXCLUDE_FROM_ALL ${sources})
target_include_directories(emulated_gpu PRIVATE emulator ${runnel_root}/src)
target_include_directories(emulated_gpu SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(emulated_gpu PRIVATE Boost::context)
# Kernels load vectors from arrays of other types, and on a GPU a misaligned load is a fault.
target_compile_options(emulated_gpu PRIVATE
    -O2 -Wno-unknown-pragmas -fno-strict-aliasing -fsanitize=alignment,bounds -fsanitize-undefined-trap-on-error)
set_target_properties(emulated_gpu PROPERTIES
    UNITY_BUILD OFF OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/emulated-gpu)

add_custom_command(TARGET emulated_gpu POST_BUILD WORKING_DIRECTORY ${PROJECT_BINARY_DIR}/emulated-gpu
    COMMAND ${CMAKE_COMMAND} -E create_symlink libcuda.so.1 libcublasLt.so.${CUDAToolkit_VERSION_MAJOR})
add_dependencies(tests emulated_gpu)

target_sources(ops_test PRIVATE graph_cache_test.cpp)
add_test(NAME ops-on-emulated-gpu COMMAND ops_test --gtest_brief=1 --gtest_filter=*/gpu)
set_tests_properties(ops-on-emulated-gpu PROPERTIES
    ENVIRONMENT "RUNNEL_TEST_GPU=1;LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/emulated-gpu")
