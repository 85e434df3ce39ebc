runnel_module(wire PUBLIC runnel_service PRIVATE runnel_hub libs::crypto)
file(GLOB format_sources CONFIGURE_DEPENDS */*.cpp)
target_sources(runnel_wire PRIVATE ${format_sources})
target_compile_definitions(runnel_wire PRIVATE RUNNEL_VERSION="${PROJECT_VERSION}")
