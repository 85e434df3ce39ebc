# nvcc compiles only the kernels, into a fatbin that is embedded in the program. The host code loads the driver
# at run time, so no CUDA library is linked.
set(image ${CMAKE_CURRENT_BINARY_DIR}/kernels.fatbin)
set(nvcc_flags
    ${nvcc_language_flags} --threads 2
    --fmad=false # same as -ffp-contract=off
    --ptxas-options=--warn-on-spills,--warn-on-local-memory-usage)
execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} --list-gpu-code OUTPUT_VARIABLE supported_architectures)
foreach(architecture ${RUNNEL_CUDA_ARCHITECTURES})
    if(supported_architectures MATCHES "sm_${architecture}\n")
        list(APPEND nvcc_flags -gencode=arch=compute_${architecture},code=sm_${architecture})
    endif()
endforeach()
list(APPEND nvcc_flags -gencode=arch=compute_90,code=compute_90) # PTX, for JIT compilation on other GPUs from 9.0 on
if(RUNNEL_WERROR)
    list(APPEND nvcc_flags --Werror all-warnings)
endif()
add_custom_command(OUTPUT ${image}
    COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} ${nvcc_flags} -MD -MF ${image}.d --fatbin -o ${image}
            ${CMAKE_CURRENT_SOURCE_DIR}/kernels/kernels.cu
    DEPENDS kernels/kernels.cu DEPFILE ${image}.d VERBATIM)
configure_file(kernel_image.cpp.in kernel_image.cpp @ONLY)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/absent\\.cpp$")
add_library(runnel_cuda OBJECT ${sources} ${CMAKE_CURRENT_BINARY_DIR}/kernel_image.cpp)
set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/kernel_image.cpp PROPERTIES
    OBJECT_DEPENDS ${image} SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(runnel_cuda SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(runnel_cuda PRIVATE runnel_formats)
target_sources(runnel_ops PRIVATE $<TARGET_OBJECTS:runnel_cuda>)
target_link_libraries(runnel_ops PRIVATE ${CMAKE_DL_LIBS})

if(RUNNEL_TESTS)
    add_subdirectory(${runnel_root}/tests/cuda tests)
endif()
