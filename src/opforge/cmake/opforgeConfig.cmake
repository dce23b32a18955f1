# opforge_add_kernels(DESTINATION <package> [PROJECT <folder of pyproject.toml>])
#
# Builds a project's kernels with the default target, and installs them with their manifest.
function(opforge_add_kernels)
  cmake_parse_arguments(PARSE_ARGV 0 ARG "" "DESTINATION;PROJECT" "")
  if(NOT ARG_DESTINATION OR ARG_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "write opforge_add_kernels(DESTINATION <package> [PROJECT <folder>])")
  endif()
  if(SKBUILD_STATE STREQUAL "editable")
    return() # Each kernel is then built on first use, and after an edit.
  endif()
  if(NOT Python_EXECUTABLE)
    find_package(Python REQUIRED COMPONENTS Interpreter)
  endif()
  if(NOT ARG_PROJECT)
    set(ARG_PROJECT "${PROJECT_SOURCE_DIR}")
  endif()

  string(MAKE_C_IDENTIFIER "opforge_${ARG_DESTINATION}" target)
  set(staging "${CMAKE_CURRENT_BINARY_DIR}/${target}_files")
  # It always runs, since opforge's own cache knows what is fresh.
  add_custom_target(${target} ALL
    COMMAND "${Python_EXECUTABLE}" -m opforge build "${ARG_PROJECT}" --into "${staging}"
    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
    USES_TERMINAL VERBATIM)
  # As plain files, which CMake does not strip: the manifest has their digests.
  install(DIRECTORY "${staging}/" DESTINATION "${ARG_DESTINATION}")
endfunction()
