# A toolchain file: builds for glibc 2.28, with what scripts/fetch-tool.sh has put in the folder
# VITRIFY_TOOLCHAIN, which is named for the architecture.
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES VITRIFY_TOOLCHAIN)
cmake_path(GET VITRIFY_TOOLCHAIN FILENAME architecture)
set(CMAKE_C_COMPILER ${VITRIFY_TOOLCHAIN}/bin/${architecture}-conda-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER ${VITRIFY_TOOLCHAIN}/bin/${architecture}-conda-linux-gnu-g++)

if(architecture STREQUAL CMAKE_HOST_SYSTEM_PROCESSOR)
  set(CMAKE_FIND_ROOT_PATH ${VITRIFY_TOOLCHAIN})
else()
  set(CMAKE_SYSTEM_NAME Linux)
  set(CMAKE_SYSTEM_PROCESSOR ${architecture})
  set(CMAKE_FIND_ROOT_PATH ${VITRIFY_TOOLCHAIN}/debian)
  set(CMAKE_LIBRARY_ARCHITECTURE ${architecture}-linux-gnu)
  set(VITRIFY_LLVM_NEEDS_NEWER_GLIBC ON)
endif()
# The machine's own libraries were built for its own glibc.
set(CMAKE_FIND_ROOT_PATH_MODE_INCLUDE ONLY)
set(CMAKE_FIND_ROOT_PATH_MODE_LIBRARY ONLY)
set(CMAKE_FIND_ROOT_PATH_MODE_PACKAGE ONLY)
set(CMAKE_FIND_ROOT_PATH_MODE_PROGRAM NEVER)
