add_library(ptc_cluster STATIC
  job_catalog.cc
  membership.cc
)
target_link_libraries(ptc_cluster PUBLIC ptc_catalog ptc_store PRIVATE spdlog::spdlog)
