add_library(fuzz_subjects STATIC mutate.cpp program.cpp readers.cpp seeds.cpp subjects.cpp)
target_link_libraries(fuzz_subjects PUBLIC vitrify_deploy)
target_compile_options(fuzz_subjects PUBLIC -O0)
vitrify_warnings(fuzz_subjects)

add_executable(fuzz_test fuzz_test.cpp)
target_link_libraries(fuzz_test PRIVATE fuzz_subjects GTest::gtest_main)
vitrify_warnings(fuzz_test)
add_test(NAME fuzz COMMAND fuzz_test)

# Without libFuzzer it is only compiled, so that it keeps up with the rest.
add_library(fuzzer_main OBJECT fuzzer.cpp)
target_link_libraries(fuzzer_main PUBLIC fuzz_subjects)
vitrify_warnings(fuzzer_main)

if(VITRIFY_SANITIZED)
  add_executable(fuzzer)
  target_link_libraries(fuzzer PRIVATE fuzzer_main)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
  # The layers that a file's contents steer, and whose coverage therefore guides the search.
  foreach(layer base graph passes fusion kernel cpu file deploy)
    target_compile_options(vitrify_${layer} PRIVATE -fsanitize=fuzzer-no-link)
  endforeach()
endif()
