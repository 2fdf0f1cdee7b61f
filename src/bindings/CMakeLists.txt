find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
                                             ${SKBUILD_SABI_COMPONENT})
if(NOT nanobind_ROOT)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                  OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()
find_package(nanobind CONFIG REQUIRED NO_CMAKE_FIND_ROOT_PATH)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
# The stable ABI is taken only where `wheel.py-api` asks for it, as `make wheel` does.
nanobind_add_module(_core STABLE_ABI NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE ${sources})
target_link_libraries(_core PRIVATE vitrify_aten vitrify_apps ${CMAKE_DL_LIBS})
vitrify_warnings(_core)

# The process may hold another LLVM or C++ library, so nothing but the entry point is exported.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(_core PRIVATE -static-libstdc++ LINKER:--version-script=${exports})
set_property(TARGET _core APPEND PROPERTY LINK_DEPENDS ${exports})

if(SKBUILD)
  install(TARGETS _core LIBRARY DESTINATION vitrify)
else()
  set(VITRIFY_EXTENSION_FOLDER ${PROJECT_SOURCE_DIR}/python/vitrify CACHE PATH "Where _core goes")
  set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${VITRIFY_EXTENSION_FOLDER})
endif()
