cmake_minimum_required(VERSION 3.22)
project(vitrify LANGUAGES C CXX)

option(VITRIFY_PYTHON "Build the Python extension" ON)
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
vitrify_layer(target USES vitrify_base)
vitrify_layer(graph USES vitrify_base)
vitrify_layer(aten USES vitrify_graph)
vitrify_layer(passes USES vitrify_graph)
vitrify_layer(plan USES vitrify_graph vitrify_target)
vitrify_layer(jit USES vitrify_target PRIVATE llvm Threads::Threads)
vitrify_layer(kernels USES vitrify_plan vitrify_jit)
vitrify_layer(runtime USES vitrify_plan vitrify_jit PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
vitrify_layer(compiler USES vitrify_passes vitrify_kernels vitrify_runtime)

if(VITRIFY_PYTHON)
  add_subdirectory(src/bindings)
endif()
