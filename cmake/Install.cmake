# Defines the install rules and the CPack packages.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

if(WIN32) # the program is at the top of the zip
    set(CMAKE_INSTALL_BINDIR .)
    set(CMAKE_INSTALL_DOCDIR manual)
    install(FILES ${bundled_dlls} TYPE BIN)
    install(DIRECTORY ${windows_toolchain}/licenses DESTINATION .)
endif()

install(TARGETS runnel)
install(TARGETS runnel_api EXPORT runnel INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/runnel TYPE INCLUDE)
install(FILES README.md CHANGELOG.md LICENSE TYPE DOC)
install(DIRECTORY docs deploy examples TYPE DOC PATTERN __pycache__ EXCLUDE)
install(FILES LICENSE TYPE DOC RENAME copyright) # Debian's name for it, which slim images keep
if(NOT WIN32)
    install(FILES src/cli/completions/runnel.bash DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions RENAME runnel)
    install(FILES src/cli/completions/runnel.zsh DESTINATION ${CMAKE_INSTALL_DATADIR}/zsh/vendor-completions RENAME _runnel)
    install(FILES src/cli/completions/runnel.fish DESTINATION ${CMAKE_INSTALL_DATADIR}/fish/vendor_completions.d)
endif()

# The library's interface is plain C, so its users need to find no other package.
set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/runnel)
install(EXPORT runnel NAMESPACE runnel:: FILE runnelConfig.cmake DESTINATION ${package_directory})
write_basic_package_version_file(runnelConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/runnelConfigVersion.cmake DESTINATION ${package_directory})

# The paths in runnel.pc are relative to that file, because the prefix can be set at install time.
file(RELATIVE_PATH include_from_lib ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/runnel.pc.in runnel.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/runnel.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

# The compiled part of the Python package, which is installed only with `--component python`.
set(in_python_package DESTINATION runnel/native COMPONENT python EXCLUDE_FROM_ALL)
install(TARGETS runnel ${in_python_package})
install(FILES $<TARGET_FILE:runnel_api> RENAME librunnel${CMAKE_SHARED_LIBRARY_SUFFIX} ${in_python_package})
if(WIN32)
    install(FILES ${bundled_dlls} ${in_python_package})
    install(DIRECTORY ${windows_toolchain}/licenses ${in_python_package})
endif()

set(CPACK_GENERATOR DEB)
if(WIN32)
    set(CPACK_GENERATOR ZIP)
    set(CPACK_SYSTEM_NAME windows-x64)
endif()
set(CPACK_MONOLITHIC_INSTALL ON)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "The Runnel authors")
set(CPACK_PACKAGE_DESCRIPTION "The runnel program, and the C library librunnel with its header.")
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
    OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON) # also makes the package run ldconfig
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS_POLICY ">=")
set(CPACK_DEBIAN_PACKAGE_DEPENDS ca-certificates) # for downloads
include(CPack)
