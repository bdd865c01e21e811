add_library(ptc_test_node STATIC test_node.cc)
target_link_libraries(ptc_test_node PUBLIC ptc_dataset)

ptc_add_test(dataset_test
  SOURCES datasets_test.cc indexer_test.cc parser_check.cc sample_order_test.cc LINKS ptc_test_node)

# Only fuzz.py builds it, with the flags that it needs; it is declared always for the linters.
add_executable(parser_fuzzer EXCLUDE_FROM_ALL parser_check.cc parser_fuzzer.cc)
target_link_libraries(parser_fuzzer PRIVATE ptc_formats nlohmann_json::nlohmann_json)
target_link_options(parser_fuzzer PRIVATE -fsanitize=fuzzer)

add_executable(dataset_bench ${PROJECT_SOURCE_DIR}/tests/bench/dataset_bench.cc)
target_link_libraries(dataset_bench PRIVATE ptc_test_node)
set_target_properties(dataset_bench PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
