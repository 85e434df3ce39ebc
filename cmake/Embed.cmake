# Embeds text files in the program.

# Sets `variable` to the concatenated contents of the files. A change to any of them reruns the configure step.
function(runnel_read_files variable)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ARGN})
    set(contents "")
    foreach(path ${ARGN})
        file(READ ${path} content)
        string(APPEND contents "${content}")
    endforeach()
    set(${variable} "${contents}" PARENT_SCOPE)
endfunction()

# Lets the target's sources include NAME.inc, which is `text` as a string literal.
function(runnel_embed target name text)
    file(CONFIGURE OUTPUT ${name}.inc CONTENT "R\"embedded(@text@)embedded\"\n" @ONLY)
    target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
    target_compile_options(${target} PRIVATE -Wno-overlength-strings)
endfunction()
