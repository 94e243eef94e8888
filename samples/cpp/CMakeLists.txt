cmake_minimum_required(VERSION 3.18)
project(segment CXX)

find_package(onnxruntime REQUIRED)
find_path(ORT_INCLUDE_DIR onnxruntime_cxx_api.h REQUIRED PATH_SUFFIXES onnxruntime onnxruntime/core/session)
find_path(STB_INCLUDE_DIR stb_image.h REQUIRED PATH_SUFFIXES stb)

add_executable(segment segment.cpp)
target_compile_features(segment PRIVATE cxx_std_17)
target_include_directories(segment PRIVATE ${ORT_INCLUDE_DIR} ${STB_INCLUDE_DIR})
# conda-forge's onnxruntime needs the C++ library in its own directory.
target_link_directories(segment PRIVATE $<TARGET_FILE_DIR:onnxruntime::onnxruntime>)
target_link_libraries(segment PRIVATE onnxruntime::onnxruntime)
