# Functions shared by the files that define the targets libs::NAME.

function(runnel_library name)
    add_library(libs::${name} INTERFACE IMPORTED GLOBAL)
    target_link_libraries(libs::${name} INTERFACE ${ARGN})
endfunction()

# Defines libs::stb from stb_image.h in `include_directory`, on platforms without a prebuilt library.
function(runnel_compile_stb include_directory)
    file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/stb_image.cpp CONTENT "#include <stb_image.h>\n")
    add_library(stb STATIC ${PROJECT_BINARY_DIR}/stb_image.cpp)
    target_include_directories(stb SYSTEM PUBLIC ${include_directory})
    target_compile_definitions(stb PRIVATE STB_IMAGE_IMPLEMENTATION STBI_ONLY_GIF STBI_ONLY_BMP)
    target_compile_options(stb PRIVATE -w)
    runnel_library(stb stb)
endfunction()

function(runnel_fail_on_missing_packages debian_packages homebrew_formulae)
    list(JOIN debian_packages " " packages)
    list(JOIN homebrew_formulae " " formulae)
    if(CMAKE_HOST_APPLE)
        message(FATAL_ERROR "Required packages are missing or too old. Install them with:\n  brew install ${formulae}")
    endif()
    message(FATAL_ERROR "Required packages are missing or too old. On Debian or Ubuntu, install them with:\n"
                        "  sudo apt-get install ${packages}")
endfunction()
