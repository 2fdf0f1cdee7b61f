# Usage: cmake -DSOURCE=FOLDER -DOUTPUT=FILE -P source_digest.cmake
# Defines `vitrify::source_digest`, which src/compiler/program_cache.h declares.
file(GLOB_RECURSE files ${SOURCE}/*)
foreach(path IN LISTS files)
  file(SHA256 ${path} own)
  string(SHA256 digest "${digest}${own}")
endforeach()
file(WRITE ${OUTPUT} "#include \"compiler/program_cache.h\"\n"
                     "const std::string_view vitrify::source_digest = \"${digest}\";\n")
