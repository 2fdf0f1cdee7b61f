# libvitrify and vitrify-run, and what `cmake --install` puts beside them.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

file(STRINGS pyproject.toml release REGEX "^version = " LIMIT_COUNT 1)
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" release "${release}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS pyproject.toml)

file(GLOB sources CONFIGURE_DEPENDS src/api/*.cpp)
add_library(vitrify SHARED ${sources})
add_library(vitrify::vitrify ALIAS vitrify)
target_include_directories(vitrify PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
# The interface only grows, so the SONAME stays at 1 whatever the release.
set_target_properties(vitrify PROPERTIES SOVERSION 1 VERSION 1.${release})
set(exports ${PROJECT_SOURCE_DIR}/src/api/exports.map)
set_property(TARGET vitrify APPEND PROPERTY LINK_DEPENDS ${exports})
# Its pool of threads lasts as long as the process, so it must never be unloaded.
target_link_options(vitrify PRIVATE ${private_libraries} LINKER:--version-script=${exports}
                                    LINKER:-z,nodelete)

# It has its own copy of the core, so that one file is all that a container needs.
find_package(CLI11 REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS src/tools/*.cpp)
add_executable(vitrify-run ${sources})
target_link_libraries(vitrify-run PRIVATE CLI11::CLI11)
set_source_files_properties(src/tools/main.cpp PROPERTIES COMPILE_OPTIONS -O0)

foreach(target vitrify vitrify-run)
  target_link_libraries(${target} PRIVATE vitrify_apps)
  target_compile_definitions(${target} PRIVATE VITRIFY_RELEASE="${release}")
  vitrify_warnings(${target})
endforeach()

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/vitrify)
install(TARGETS vitrify EXPORT vitrify INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS vitrify-run)
install(DIRECTORY include/vitrify TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)
install(DIRECTORY licenses TYPE DOC)
install(EXPORT vitrify NAMESPACE vitrify:: FILE vitrifyConfig.cmake DESTINATION ${package})
write_basic_package_version_file(vitrifyConfigVersion.cmake VERSION ${release}
                                 COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/vitrifyConfigVersion.cmake DESTINATION ${package})

if(VITRIFY_TESTS)
  # The tests call the shared library. They take the file layer only to write their programs.
  file(GLOB tests CONFIGURE_DEPENDS tests/cpp/api/*.cpp)
  add_executable(api_test ${tests})
  target_link_libraries(api_test PRIVATE vitrify vitrify_file GTest::gmock GTest::gtest_main)
  target_compile_options(api_test PRIVATE -O0)
  vitrify_warnings(api_test)
  add_test(NAME api COMMAND api_test)

  add_subdirectory(examples/native)
endif()
