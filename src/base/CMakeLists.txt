find_package(Threads REQUIRED)

runnel_module(base PUBLIC libs::json Threads::Threads PRIVATE libs::crypto libs::iconv ${CMAKE_DL_LIBS})

if(WIN32)
    file(GLOB system_sources CONFIGURE_DEPENDS os/windows/*.cpp)
    target_link_libraries(runnel_base PRIVATE libs::boost ws2_32)
else()
    file(GLOB system_sources CONFIGURE_DEPENDS os/posix/*.cpp)
    list(APPEND system_sources $<IF:$<PLATFORM_ID:Darwin>,os/macos.cpp,os/linux.cpp>)
endif()
target_sources(runnel_base PRIVATE os/thread.cpp ${system_sources})
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    target_sources(runnel_base PRIVATE os/x86.cpp)
endif()

# Dead-code stripping keeps process-wide calls, such as installing signal handlers, out of the shared library.
target_compile_options(runnel_base PRIVATE -ffunction-sections)
if(APPLE)
    target_link_options(runnel_base INTERFACE LINKER:-dead_strip)
else()
    target_link_options(runnel_base INTERFACE LINKER:--gc-sections)
    target_link_options(runnel_base INTERFACE LINKER:--build-id) # for os::get_build_id
endif()
