add_library(ptc_fuse STATIC direct_io.cc inode_table.cc mount.cc operations.cc tree.cc)
target_compile_definitions(ptc_fuse PRIVATE FUSE_USE_VERSION=35)
target_link_libraries(ptc_fuse PUBLIC ptc_absl PRIVATE PkgConfig::FUSE3 spdlog::spdlog)
