add_library(ptc_core STATIC
  box.cc
  devices.cc
  dtype.cc
  mesh.cc
  shard.cc
  strided_copy.cc
)
target_link_libraries(ptc_core PUBLIC ptc_absl PRIVATE nlohmann_json::nlohmann_json PkgConfig::RE2)
