# Finds the CUDA toolkit. Sets nvcc_compiles_kernels if its nvcc accepts the kernels together with this C++ compiler's
# headers, and nvcc_language_flags to the flags that it needs for them.
find_package(CUDAToolkit 13.0 QUIET)
if(NOT CUDAToolkit_FOUND)
    if(CUDAToolkit_VERSION)
        message(NOTICE "The CUDA backend is disabled: it requires toolkit 13.0, and found ${CUDAToolkit_VERSION}.")
    endif()
    return()
endif()

# nvcc takes only C++20 and rejects GCC 16 as its host compiler, which only preprocesses here: no host code is emitted.
set(nvcc_language_flags
    -std=c++20 --expt-relaxed-constexpr -allow-unsupported-compiler -ccbin ${CMAKE_CXX_COMPILER} -I ${runnel_root}/src)

# A success is cached, so later errors in the kernels fail the build instead of disabling the backend.
set(nvcc_identity "${CUDAToolkit_NVCC_EXECUTABLE} ${CUDAToolkit_VERSION} ${CMAKE_CXX_COMPILER_VERSION}")
if(NOT nvcc_identity STREQUAL RUNNEL_CHECKED_NVCC)
    # With --fdevice-syntax-only, nvcc checks the source without generating code.
    execute_process(
        COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} ${nvcc_language_flags} -arch=compute_90 --ptx --fdevice-syntax-only
                -o ${PROJECT_BINARY_DIR}/nvcc-check.ptx ${runnel_root}/src/ops/cuda/kernels/kernels.cu
        RESULT_VARIABLE nvcc_status OUTPUT_FILE ${PROJECT_BINARY_DIR}/nvcc-check.log ERROR_FILE ${PROJECT_BINARY_DIR}/nvcc-check.log)
    if(NOT nvcc_status EQUAL 0)
        message(NOTICE "The CUDA backend is disabled: nvcc ${CUDAToolkit_VERSION} cannot compile the kernels with "
                       "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}; see ${PROJECT_BINARY_DIR}/nvcc-check.log.")
        return()
    endif()
    set(RUNNEL_CHECKED_NVCC "${nvcc_identity}" CACHE INTERNAL "")
endif()
set(nvcc_compiles_kernels ON)
