# Compiles an ONNX model as a part of a CMake build:
#
#   clbridge_compile(detector yolox.onnx --task detect --head yolox --format nv12)
#   target_link_libraries(app PRIVATE detector)
#
# This makes a static library called `detector`, whose users can include "detector.h". The variable
# detector_WEIGHTS gets the path of the weights. The flags are those of `clbridge compile`, and
# relative paths start from the current source folder.
include_guard(GLOBAL)
find_program(CLBRIDGE_EXECUTABLE clbridge REQUIRED)

function(clbridge_compile name model)
    find_package(OpenCL REQUIRED)
    set(folder "${CMAKE_CURRENT_BINARY_DIR}/${name}_code")
    set(sources "${folder}/${name}.c" "${folder}/clbridge.c")
    set(headers "${folder}/${name}.h" "${folder}/clbridge.h")
    # Any argument that is a file, such as the labels, is an input too.
    set(inputs "${CLBRIDGE_EXECUTABLE}")
    foreach(argument IN ITEMS "${model}" ${ARGN})
        get_filename_component(path "${argument}" ABSOLUTE)
        if(EXISTS "${path}" AND NOT IS_DIRECTORY "${path}")
            list(APPEND inputs "${path}")
        endif()
    endforeach()
    add_custom_command(
        OUTPUT ${sources} ${headers} "${folder}/${name}.weights"
        COMMAND "${CLBRIDGE_EXECUTABLE}" compile "${model}" -o "${folder}/${name}" ${ARGN}
        DEPENDS ${inputs}
        WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
        VERBATIM)
    add_library(${name} STATIC ${sources} ${headers})
    set_target_properties(${name} PROPERTIES C_STANDARD 99 POSITION_INDEPENDENT_CODE ON)
    target_include_directories(${name} PUBLIC "${folder}")
    target_link_libraries(${name} PUBLIC OpenCL::OpenCL)
    set(${name}_WEIGHTS "${folder}/${name}.weights" PARENT_SCOPE)
endfunction()
