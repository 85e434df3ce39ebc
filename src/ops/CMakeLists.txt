runnel_module(ops PUBLIC runnel_formats)
file(GLOB subdirectory_sources CONFIGURE_DEPENDS cpu/*.cpp sampling/*.cpp)
target_sources(runnel_ops PRIVATE ${subdirectory_sources})
target_compile_options(runnel_ops PRIVATE -O3) # scalar loops rely on auto-vectorization, in every preset

# One object for each instruction set; cpu/kernels.cpp chooses among them at run time.
# Sanitizers make the unrolled kernels tens of times slower, so they instrument only the portable instantiation of those templates.
function(add_instruction_set name)
    if(RUNNEL_SANITIZE AND NOT name STREQUAL "portable")
        list(APPEND ARGN -fno-sanitize=all)
    endif()
    target_sources(runnel_ops PRIVATE cpu/isa/${name}.cpp)
    set_source_files_properties(cpu/isa/${name}.cpp PROPERTIES
        SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS "-O2;${ARGN}")
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    set(avx2 -mavx2 -mfma -mf16c)
    set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
    add_instruction_set(avx2 ${avx2})
    add_instruction_set(avx_vnni ${avx2} -mavxvnni)
    add_instruction_set(avx512 ${avx512})
    add_instruction_set(avx512_vnni ${avx512} -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    add_instruction_set(neon)
    add_instruction_set(neon_dotprod -march=armv8.2-a+dotprod)
    add_instruction_set(neon_i8mm -march=armv8.2-a+dotprod+i8mm)
endif()

if(RUNNEL_CUDA)
    include(${runnel_root}/cmake/CudaToolkit.cmake)
endif()
if(nvcc_compiles_kernels)
    message(STATUS "CUDA backend: with toolkit ${CUDAToolkit_VERSION}")
    add_subdirectory(cuda)
else()
    message(STATUS "CUDA backend: disabled")
    target_sources(runnel_ops PRIVATE cuda/absent.cpp)
    set_source_files_properties(cuda/absent.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endif()

if(RUNNEL_TESTS)
    runnel_module_tests(sampling runnel_ops) # ops_test is slow to compile
    target_compile_options(ops_test PRIVATE -Wno-psabi) # the emulated vectors are wider than the registers
endif()
