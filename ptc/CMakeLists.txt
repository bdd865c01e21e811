add_library(ptc_core STATIC
  array_check.cc
  assignment.cc
  box.cc
  builtin_specs.cc
  copy_plan.cc
  demand.cc
  devices.cc
  dtype.cc
  flat_layout.cc
  gaps.cc
  json_field.cc
  layout.cc
  layouts.cc
  learning.cc
  load_balance.cc
  local_array.cc
  manifest.cc
  manifest_format.cc
  mesh.cc
  node_order.cc
  overlay.cc
  padding.cc
  part.cc
  pattern.cc
  planner.cc
  rank_grid.cc
  replica_check.cc
  routing.cc
  sample_order.cc
  shard.cc
  spec.cc
  spec_parser.cc
  spread.cc
  strided_copy.cc
)
target_link_libraries(ptc_core PUBLIC ptc_absl
  PRIVATE nlohmann_json::nlohmann_json PkgConfig::RAPIDJSON PkgConfig::RE2)
