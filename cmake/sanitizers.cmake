# A toolchain file: builds with Clang under AddressSanitizer and UndefinedBehaviorSanitizer, and
# adds the fuzzers.
find_program(CMAKE_C_COMPILER NAMES clang-20 clang-19 clang-18 clang REQUIRED)
find_program(CMAKE_CXX_COMPILER NAMES clang++-20 clang++-19 clang++-18 clang++ REQUIRED)

# The check of function types reads the bytes before a callee, and a generated kernel has none.
set(CMAKE_C_FLAGS_INIT "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize=function \
-fno-sanitize-recover=all -gline-tables-only -fno-omit-frame-pointer")
# fmt is linked as a library: instrumenting it anew in each file would double the build's time.
set(CMAKE_CXX_FLAGS_INIT "${CMAKE_C_FLAGS_INIT} -D_GLIBCXX_ASSERTIONS -UFMT_HEADER_ONLY")
# A program in C loads libvitrify, which needs the sanitizers' support for C++.
set(CMAKE_EXE_LINKER_FLAGS_INIT -fsanitize-link-c++-runtime)
set(CMAKE_C_STANDARD_LIBRARIES_INIT -lstdc++)
set(CMAKE_CXX_STANDARD_LIBRARIES_INIT -lfmt)
set(VITRIFY_SANITIZED ON)
