add_subdirectory(catalog)
add_subdirectory(dataset)

ptc_add_test(daemon_test SOURCES agreement_test.cc fetch_test.cc slow_source_test.cc store_test.cc LINKS ptc_job)
