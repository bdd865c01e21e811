add_subdirectory(catalog)
add_subdirectory(dataset)

ptc_add_test(daemon_test
  SOURCES agreement_test.cc fetch_test.cc lineage_test.cc slow_source_test.cc store_test.cc
  LINKS ptc_job)

ptc_add_test(conditions_test SOURCES conditions_test.cc LINKS ptc_job)
target_compile_definitions(conditions_test PRIVATE PTC_DOCS_DIR="${PROJECT_SOURCE_DIR}/docs")
