cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH runnel_root)

if(RUNNEL_TESTS)
    add_custom_target(drivers) # the part of `tests` that pytest needs
endif()

# runnel_module(NAME [SHARED] [PUBLIC libraries...] [PRIVATE libraries...])
#
# Defines the library runnel_NAME, static unless SHARED, from every .cpp file in the current directory. With RUNNEL_TESTS, also:
#   tests/NAME/*_test.cpp           one GoogleTest program, NAME_test
#   tests/NAME/*_driver.cpp         a program each, through which pytest compares the module with a reference
#   benchmarks/NAME/*_bench.cpp     a Google Benchmark program each
function(runnel_module name)
    cmake_parse_arguments(arg "SHARED" "" "PUBLIC;PRIVATE" ${ARGN})
    file(GLOB sources CONFIGURE_DEPENDS *.cpp)
    list(FILTER sources EXCLUDE REGEX "/main\\.cpp$")
    if(arg_SHARED)
        add_library(runnel_${name} SHARED ${sources})
    else()
        add_library(runnel_${name} STATIC ${sources})
    endif()
    target_include_directories(runnel_${name} PUBLIC $<BUILD_INTERFACE:${runnel_root}/src>)
    # Assertions name their file without the checkout's path, so that ccache can share objects between checkouts.
    target_compile_options(runnel_${name} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fmacro-prefix-map=${runnel_root}/=>)
    target_link_libraries(runnel_${name} PUBLIC ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})
    if(RUNNEL_TESTS)
        runnel_module_tests(${name} runnel_${name})
    endif()
endfunction()

# Defines the programs of tests/NAME and benchmarks/NAME, which link `library`.
function(runnel_module_tests name library)
    file(GLOB tests CONFIGURE_DEPENDS ${runnel_root}/tests/${name}/*_test.cpp)
    if(tests)
        _runnel_add_test_program(tests ${name}_test "${tests}" ${library} GTest::gmock GTest::gtest_main)
        add_test(NAME ${name} COMMAND ${name}_test --gtest_brief=1)
    endif()
    file(GLOB drivers CONFIGURE_DEPENDS ${runnel_root}/tests/${name}/*_driver.cpp)
    foreach(source ${drivers})
        cmake_path(GET source STEM program)
        _runnel_add_test_program(tests ${program} ${source} ${library})
        add_dependencies(drivers ${program})
    endforeach()
    if(CMAKE_CROSSCOMPILING) # nothing is timed under an emulator
        return()
    endif()
    file(GLOB benches CONFIGURE_DEPENDS ${runnel_root}/benchmarks/${name}/*_bench.cpp)
    foreach(source ${benches})
        find_package(benchmark 1.7 REQUIRED)
        cmake_path(GET source STEM program)
        _runnel_add_test_program(benchmarks ${program} ${source} ${library} benchmark::benchmark_main)
    endforeach()
endfunction()

function(_runnel_add_test_program group program sources)
    add_executable(${program} EXCLUDE_FROM_ALL ${sources})
    target_include_directories(${program} PRIVATE ${runnel_root}/tests)
    target_link_libraries(${program} PRIVATE ${ARGN})
    set_target_properties(${program} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
    if(group STREQUAL "tests")
        target_compile_options(${program} PRIVATE -O0) # compiling tests takes far longer than running them
    endif()
    add_dependencies(${group} ${program})
endfunction()
