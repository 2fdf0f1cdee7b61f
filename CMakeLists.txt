cmake_minimum_required(VERSION 3.22)
project(vitrify LANGUAGES C CXX)

option(VITRIFY_PYTHON "Build the Python extension" ON)
option(VITRIFY_NATIVE "Build libvitrify and vitrify-run, unless this is a wheel" ON)
option(VITRIFY_TESTS "Build the C++ tests" OFF)
option(VITRIFY_WERROR "Treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
# The hot loops are generated at run time; more optimisation here only slows the build.
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG")

include(cmake/Dependencies.cmake)
include(cmake/Layers.cmake)

# Lowest first. A layer can include only the headers of those that it names, and of theirs.
vitrify_layer(base USES fmt::fmt-header-only PRIVATE xxhash)
vitrify_layer(graph USES vitrify_base)
vitrify_layer(aten USES vitrify_graph)
vitrify_layer(passes USES vitrify_graph)
vitrify_layer(file USES vitrify_graph nlohmann_json::nlohmann_json)
vitrify_layer(kernel USES vitrify_graph)
vitrify_layer(fusion USES vitrify_kernel)
vitrify_layer(codegen USES vitrify_kernel PRIVATE llvm Threads::Threads)
vitrify_layer(runtime USES vitrify_graph)
foreach(target cpu cuda)
  vitrify_layer(${target} USES vitrify_passes vitrify_fusion vitrify_codegen vitrify_runtime
                PRIVATE llvm Threads::Threads ${CMAKE_DL_LIBS})
endforeach()
vitrify_layer(compiler USES vitrify_cpu vitrify_cuda)
file(GLOB_RECURSE all_sources CONFIGURE_DEPENDS src/*)
add_custom_command(
  OUTPUT source_digest.cpp
  DEPENDS ${all_sources} cmake/source_digest.cmake
  COMMAND ${CMAKE_COMMAND} -DSOURCE=${PROJECT_SOURCE_DIR}/src -DOUTPUT=source_digest.cpp -P
          ${PROJECT_SOURCE_DIR}/cmake/source_digest.cmake
  VERBATIM)
target_sources(vitrify_compiler PRIVATE source_digest.cpp)
vitrify_layer(deploy USES vitrify_compiler vitrify_file)
vitrify_layer(text USES vitrify_file PRIVATE unicode)
vitrify_layer(apps USES vitrify_deploy vitrify_text)

if(VITRIFY_NATIVE AND NOT SKBUILD)
  include(cmake/Native.cmake)
endif()
if(VITRIFY_PYTHON)
  add_subdirectory(src/bindings)
endif()
if(VITRIFY_TESTS)
  add_subdirectory(tests/fuzz)
  add_subdirectory(tests/gpu EXCLUDE_FROM_ALL)
endif()
