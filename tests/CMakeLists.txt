find_package(GTest REQUIRED)

# ptc_add_test(NAME SOURCES files... LINKS targets...)
function(ptc_add_test name)
  cmake_parse_arguments(arg "" "" "SOURCES;LINKS" ${ARGN})
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LINKS} GTest::gmock GTest::gtest_main)
  # Optimising GoogleTest's macros takes longer than running them.
  target_compile_options(${name} PRIVATE -O0)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1 WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600)
endfunction()

add_subdirectory(ptc)
add_subdirectory(fuse)
add_subdirectory(daemon)
add_subdirectory(daemon/checkpoint)
add_subdirectory(sim)
add_subdirectory(client)
add_subdirectory(gpu)
add_subdirectory(bench)

# scripts/sanitize.sh links it into every program. Declared so that the linter sees it.
add_library(absl_annotations OBJECT EXCLUDE_FROM_ALL tsan/absl_annotations.cc)

# Built only by their tests, from outside; declared so that the linter sees them.
add_library(outside_project OBJECT EXCLUDE_FROM_ALL
  compatibility/programs/worker.cc deploy/outside/outside.cc)
target_link_libraries(outside_project PRIVATE ptc_client)
