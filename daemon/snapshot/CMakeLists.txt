add_library(ptc_snapshot STATIC
  inventory.cc
  loader.cc
  part_layout.cc
  probes.cc
  receiver.cc
  sealer.cc
  source_check.cc
)
target_link_libraries(ptc_snapshot PUBLIC ptc_cluster ptc_transport
  PRIVATE spdlog::spdlog)
