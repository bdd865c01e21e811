add_library(ptc_core STATIC
  data/sample_order.cc
  dtype.cc
  geometry/box.cc
  geometry/gaps.cc
  geometry/overlay.cc
  geometry/shard.cc
  geometry/strided_copy.cc
  layout/builtin_specs.cc
  layout/devices.cc
  layout/flat_layout.cc
  layout/json_field.cc
  layout/layout.cc
  layout/layouts.cc
  layout/learning.cc
  layout/local_array.cc
  layout/mesh.cc
  layout/padding.cc
  layout/pattern.cc
  layout/rank_grid.cc
  layout/spec.cc
  layout/spec_parser.cc
  manifest/array_check.cc
  manifest/manifest.cc
  manifest/manifest_format.cc
  manifest/part.cc
  manifest/replica_check.cc
  plan/assignment.cc
  plan/copy_plan.cc
  plan/demand.cc
  plan/load_balance.cc
  plan/node_order.cc
  plan/planner.cc
  plan/routing.cc
  plan/spread.cc
)
target_link_libraries(ptc_core PUBLIC ptc_absl
  PRIVATE nlohmann_json::nlohmann_json PkgConfig::RAPIDJSON PkgConfig::RE2)
