# cmake -S examples/c -B build/c -DMODEL=$PWD/yolox_nano.onnx && cmake --build build/c
#
# `video` is built if FFmpeg's libraries are found, and `stages` if ONNX Runtime's are.
cmake_minimum_required(VERSION 3.18)
project(clbridge_examples C)

set(MODEL "" CACHE FILEPATH "A detector's ONNX file")
set(FLAGS "--head yolox --channels bgr --scale 1 --fit letterbox --align top-left"
    CACHE STRING "The flags of clbridge compile that suit the detector")
if(NOT EXISTS "${MODEL}")
    message(FATAL_ERROR "Pass a detector, as in -DMODEL=/path/to/yolox_nano.onnx")
endif()
separate_arguments(flags NATIVE_COMMAND "${FLAGS}")

execute_process(COMMAND clbridge compile --cmake-file
                OUTPUT_VARIABLE function OUTPUT_STRIP_TRAILING_WHITESPACE)
include("${function}")

set(CMAKE_C_STANDARD 99)
add_compile_definitions(CL_TARGET_OPENCL_VERSION=120)

find_package(PkgConfig)
if(PkgConfig_FOUND)
    pkg_check_modules(FFMPEG IMPORTED_TARGET libavcodec libavformat libavutil)
endif()
if(FFMPEG_FOUND)
    clbridge_compile(detector "${MODEL}" --task detect --format yuv420p ${flags})
    add_executable(video video.c)
    target_link_libraries(video PRIVATE detector PkgConfig::FFMPEG)
    target_compile_definitions(video PRIVATE WEIGHTS="${detector_WEIGHTS}")
else()
    message(STATUS "video is left out. It needs libavcodec, libavformat and libavutil.")
endif()

find_path(ORT_INCLUDE onnxruntime_c_api.h HINTS "${ORT_ROOT}/include"
          PATH_SUFFIXES onnxruntime onnxruntime/core/session)
find_library(ORT_LIBRARY onnxruntime HINTS "${ORT_ROOT}/lib")
if(ORT_INCLUDE AND ORT_LIBRARY)
    clbridge_compile(halves "${MODEL}" --stages --task detect --format nv12 --matrix bt601
                     --range limited ${flags})
    add_executable(stages stages.c)
    target_include_directories(stages SYSTEM PRIVATE "${ORT_INCLUDE}")
    target_link_libraries(stages PRIVATE halves "${ORT_LIBRARY}")
    target_compile_definitions(stages PRIVATE WEIGHTS="${halves_WEIGHTS}")
else()
    message(STATUS "stages is left out. Pass -DORT_ROOT with ONNX Runtime's include and lib.")
endif()
