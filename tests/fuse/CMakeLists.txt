ptc_add_test(fuse_test SOURCES mount_test.cc LINKS ptc_fuse PkgConfig::FUSE3)
target_compile_definitions(fuse_test PRIVATE FUSE_USE_VERSION=35)
