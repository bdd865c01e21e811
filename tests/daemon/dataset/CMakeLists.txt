add_library(ptc_test_node STATIC test_node.cc)
target_link_libraries(ptc_test_node PUBLIC ptc_dataset)

ptc_add_test(dataset_test SOURCES datasets_test.cc sample_order_test.cc LINKS ptc_test_node)
