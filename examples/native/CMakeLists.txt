# cmake -S examples/native -B examples-build -DCMAKE_PREFIX_PATH=<where Vitrify was installed>
cmake_minimum_required(VERSION 3.22)
project(vitrify_examples LANGUAGES C CXX)

if(NOT TARGET vitrify::vitrify)
  find_package(vitrify 0.1 REQUIRED)
endif()
find_package(Threads REQUIRED)

add_executable(classify classify.c)
target_compile_features(classify PRIVATE c_std_99)
target_link_libraries(classify PRIVATE vitrify::vitrify)

add_executable(serve serve.cpp)
target_compile_features(serve PRIVATE cxx_std_17)
target_link_libraries(serve PRIVATE vitrify::vitrify Threads::Threads)

add_executable(generate generate.c)
target_compile_features(generate PRIVATE c_std_99)
target_link_libraries(generate PRIVATE vitrify::vitrify)

add_executable(embed embed.cpp)
target_compile_features(embed PRIVATE cxx_std_17)
target_link_libraries(embed PRIVATE vitrify::vitrify)
