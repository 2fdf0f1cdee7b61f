find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json 3.9 REQUIRED)

find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
add_library(xxhash INTERFACE)
target_include_directories(xxhash SYSTEM INTERFACE ${XXHASH_INCLUDE_DIR})
target_compile_definitions(xxhash INTERFACE XXH_INLINE_ALL)

# For tokenizers. They are linked statically, so that a program needs nothing more to run.
add_library(unicode INTERFACE)
foreach(header pcre2 utf8proc)
  find_path(${header}_INCLUDE_DIR ${header}.h REQUIRED)
  target_include_directories(unicode SYSTEM INTERFACE ${${header}_INCLUDE_DIR})
endforeach()
foreach(library pcre2-8 utf8proc)
  find_library(${library}_LIBRARY NAMES lib${library}.a ${library} REQUIRED)
  target_link_libraries(unicode INTERFACE ${${library}_LIBRARY})
endforeach()

# LLVM is found through llvm-config, since its CMake package demands libraries that Vitrify does
# not use. Set LLVM_CONFIG to choose among several installations.
find_program(LLVM_CONFIG NAMES llvm-config-20 llvm-config-19 llvm-config-18 llvm-config-22
                               llvm-config-21 llvm-config)
set(llvm_advice "On Debian or Ubuntu: sudo apt-get install llvm-19-dev libzstd-dev zlib1g-dev")
if(NOT LLVM_CONFIG)
  message(FATAL_ERROR "Vitrify needs LLVM 18 or later, and found no llvm-config. ${llvm_advice}")
endif()

function(ask_llvm_config answer)
  execute_process(COMMAND ${LLVM_CONFIG} --link-static ${ARGN} RESULT_VARIABLE failed
                  OUTPUT_VARIABLE output ERROR_VARIABLE error)
  if(failed)
    message(FATAL_ERROR "Vitrify needs LLVM's static libraries. ${llvm_advice}\n${error}")
  endif()
  separate_arguments(output UNIX_COMMAND "${output}")
  set(${answer} ${output} PARENT_SCOPE)
endfunction()

ask_llvm_config(llvm_version --version)
if(llvm_version VERSION_LESS 18)
  message(FATAL_ERROR "Vitrify needs LLVM 18 or later, not ${llvm_version}. ${llvm_advice}")
endif()

add_library(llvm INTERFACE)
set(llvm_components bitwriter runtimedyld scalaropts)
ask_llvm_config(llvm_back_ends --targets-built)
foreach(back_end X86 AArch64 NVPTX)
  if(back_end IN_LIST llvm_back_ends)
    string(TOLOWER ${back_end} component)
    list(APPEND llvm_components ${component}codegen)
    string(TOUPPER ${back_end} macro)
    target_compile_definitions(llvm INTERFACE VITRIFY_LLVM_${macro})
  endif()
endforeach()
ask_llvm_config(llvm_include_dir --includedir)
ask_llvm_config(llvm_libraries --libfiles ${llvm_components})
target_include_directories(llvm SYSTEM INTERFACE ${llvm_include_dir})
target_link_libraries(llvm INTERFACE ${llvm_libraries} Threads::Threads ${CMAKE_DL_LIBS})

if(VITRIFY_LLVM_NEEDS_NEWER_GLIBC)
  add_library(newer_glibc STATIC ${CMAKE_CURRENT_LIST_DIR}/newer_glibc.c)
  target_link_libraries(llvm INTERFACE newer_glibc)
endif()

# Of the system libraries that LLVM was built with, these components call only a few.
ask_llvm_config(llvm_system_libraries --system-libs)
foreach(library z zstd tinfo)
  if("-l${library}" IN_LIST llvm_system_libraries)
    find_library(LLVM_${library}_LIBRARY ${library})
    if(NOT LLVM_${library}_LIBRARY)
      message(FATAL_ERROR "LLVM needs lib${library}, which was not found. ${llvm_advice}")
    endif()
    target_link_libraries(llvm INTERFACE ${LLVM_${library}_LIBRARY})
  endif()
endforeach()

# The process may hold another LLVM, such as Triton's, and another libstdc++. A sanitizer's
# allocator, though, must be seen by all of the process.
if(NOT VITRIFY_SANITIZED)
  set(private_libraries LINKER:--exclude-libs,ALL -static-libstdc++)
endif()
target_link_options(llvm INTERFACE ${private_libraries} LINKER:--gc-sections)
