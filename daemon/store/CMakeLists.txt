add_library(ptc_store STATIC
  arena.cc
  arena_folder.cc
  block.cc
  checksum.cc
  compaction.cc
  contents.cc
  digests.cc
  files.cc
  store.cc
  truncation_guard.cc
  verifier.cc
)
target_link_libraries(ptc_store PUBLIC ptc_base ptc_core ptc_daemon_proto PRIVATE PkgConfig::XXHASH)
