runnel_module(api SHARED PRIVATE runnel_frontend runnel_wire)
target_compile_definitions(runnel_api PRIVATE RUNNEL_VERSION="${PROJECT_VERSION}")
target_include_directories(runnel_api PUBLIC $<BUILD_INTERFACE:${runnel_root}/include>)

# Only the C functions are exported; standard library template instantiations are hidden too.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
if(APPLE)
    target_link_options(runnel_api PRIVATE LINKER:-exported_symbol,_runnel_*)
else()
    target_link_options(runnel_api PRIVATE LINKER:--version-script=${exports} LINKER:--no-undefined)
endif()

# SOVERSION changes only on an incompatible change to runnel.h.
set_target_properties(runnel_api PROPERTIES
    OUTPUT_NAME runnel EXPORT_NAME runnel VERSION ${PROJECT_VERSION} SOVERSION 0 CXX_VISIBILITY_PRESET default
    LINK_DEPENDS ${exports} LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
