# Defines `fuzz`, a libFuzzer program with one target for each *_fuzz.cpp. The `asan` preset builds it and run.py runs it.
# Other builds define only the object library, so that `make lint` checks the sources.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(fuzz_targets OBJECT EXCLUDE_FROM_ALL ${sources})
target_include_directories(fuzz_targets PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(fuzz_targets PUBLIC runnel_wire)
if(NOT RUNNEL_FUZZ)
    return()
endif()

# Only the modules that parse input get coverage instrumentation; elsewhere it would only slow the fuzzer down.
foreach(module base formats tokenizer image models jinja grammar chat service wire)
    target_compile_options(runnel_${module} PRIVATE -fsanitize=fuzzer-no-link)
endforeach()

add_executable(fuzz)
target_link_libraries(fuzz PRIVATE fuzz_targets)
target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
set_target_properties(fuzz PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
