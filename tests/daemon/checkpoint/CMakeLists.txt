# Only ../dataset/fuzz.py builds it, with the flags that it needs; it is declared always for the
# linters. It names its few sources, since whole libraries take minutes to build with sanitizers.
set(fuzzed daemon/checkpoint/safetensors.cc daemon/dataset/input.cc ptc/geometry/box.cc ptc/dtype.cc
  ptc/layout/json_field.cc ptc/geometry/shard.cc)
list(TRANSFORM fuzzed PREPEND ${PROJECT_SOURCE_DIR}/)
add_executable(safetensors_fuzzer EXCLUDE_FROM_ALL safetensors_fuzzer.cc ${fuzzed})
target_link_libraries(safetensors_fuzzer PRIVATE ptc_absl nlohmann_json::nlohmann_json)
target_link_options(safetensors_fuzzer PRIVATE -fsanitize=fuzzer)
