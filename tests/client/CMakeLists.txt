ptc_add_test(client_test
  SOURCES arrays_test.cc job_test.cc test_cluster.cc
  LINKS ptc_client ptc_worker_proto)
target_compile_definitions(client_test PRIVATE PTC_BIN_DIR="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
