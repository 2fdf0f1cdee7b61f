# The stand-in for CUDA's libraries, with the PTX interpreter inside it. It needs no CUDA toolkit.
file(GLOB sources CONFIGURE_DEPENDS interpreter/*.cpp standin/*.cpp)
add_library(standin SHARED ${sources})
vitrify_warnings(standin)
target_compile_features(standin PRIVATE cxx_std_20)
target_include_directories(standin PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
# Registers are read as whichever type an instruction names. Nothing reads errno or the flags.
target_compile_options(standin PRIVATE -O1 -fno-strict-aliasing -fno-math-errno -fno-trapping-math)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  target_compile_options(standin PRIVATE -march=x86-64-v3)
endif()
# Only the loops over lanes and bytes repay the time that optimising takes.
foreach(name access addressing bulk collective conversion decoder execute floating global_memory
             integer mbarriers region shared_memory staging warp_group)
  set_source_files_properties(interpreter/${name}.cpp PROPERTIES COMPILE_OPTIONS
                                                                 "-O3;-ffp-contract=off")
endforeach()
set_source_files_properties(interpreter/matrix.cpp PROPERTIES COMPILE_OPTIONS
                                                              "-O3;-ffp-contract=fast")
# A preloaded library must not lend its copies of the standard library's templates to others.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/standin/exports.map)
target_link_options(standin PRIVATE LINKER:--version-script=${exports} LINKER:-Bsymbolic)
target_link_libraries(standin PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(
  standin
  PROPERTIES OUTPUT_NAME cuda
             SUFFIX .so.1
             CXX_VISIBILITY_PRESET hidden
             CXX_SCAN_FOR_MODULES OFF
             LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/standin)
