runnel_module(cli PUBLIC runnel_frontend runnel_server runnel_batch runnel_convert PRIVATE libs::boost)

foreach(shell bash zsh fish)
    runnel_read_files(script completions/runnel.${shell})
    runnel_embed(runnel_cli ${shell}_completion "${script}")
endforeach()

add_executable(runnel main.cpp)
target_compile_definitions(runnel PRIVATE RUNNEL_VERSION="${PROJECT_VERSION}")
target_link_libraries(runnel PRIVATE runnel_cli)
set_target_properties(runnel PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

if(WIN32)
    target_sources(runnel_cli PRIVATE line_editors/windows_console.cpp)
    target_sources(runnel PRIVATE ${runnel_root}/cmake/windows/runnel.rc)
    target_link_options(runnel PRIVATE LINKER:--stack,8388608) # 8 MiB, the main thread's stack size on Linux
else()
    target_sources(runnel_cli PRIVATE line_editors/libedit.cpp)
    target_link_libraries(runnel_cli PRIVATE libs::edit)
endif()
