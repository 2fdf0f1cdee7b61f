if(VITRIFY_TESTS)
  enable_testing()
  find_package(GTest REQUIRED)
  # Tests are not optimised, which builds them sooner, but these do their arithmetic.
  set_source_files_properties(tests/cpp/compiler/reference.cpp tests/cpp/compiler/trial.cpp
                              tests/cpp/compiler/amx_emulator.cpp
                              PROPERTIES COMPILE_OPTIONS -O1)
endif()

function(vitrify_warnings target)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wshadow -Wno-missing-field-initializers
                                           $<$<BOOL:${VITRIFY_WERROR}>:-Werror>)
endfunction()

# Makes the library vitrify_<name> from src/<name>, and its test program from tests/cpp/<name>.
# Each layer has an include root that holds a link to its own folder alone, so an include that
# goes against the order of the layers does not compile.
function(vitrify_layer name)
  cmake_parse_arguments(LAYER "" "" "USES;PRIVATE" ${ARGN})
  set(root ${PROJECT_BINARY_DIR}/layers/${name})
  file(MAKE_DIRECTORY ${root})
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/src/${name} ${root}/${name} SYMBOLIC)

  file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/${name}/*.cpp)
  add_library(vitrify_${name} STATIC ${sources})
  target_include_directories(vitrify_${name} PUBLIC ${root})
  target_link_libraries(vitrify_${name} PUBLIC ${LAYER_USES} PRIVATE ${LAYER_PRIVATE})
  vitrify_warnings(vitrify_${name})

  file(GLOB tests CONFIGURE_DEPENDS tests/cpp/${name}/*.cpp)
  if(VITRIFY_TESTS AND tests)
    add_executable(${name}_test ${tests})
    target_link_libraries(${name}_test PRIVATE vitrify_${name} GTest::gmock GTest::gtest_main)
    target_compile_options(${name}_test PRIVATE -O0)
    vitrify_warnings(${name}_test)
    add_test(NAME ${name} COMMAND ${name}_test)
  endif()
endfunction()
