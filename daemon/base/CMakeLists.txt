add_library(ptc_base STATIC fault_point.cc)
target_link_libraries(ptc_base PRIVATE ptc_core spdlog::spdlog)
