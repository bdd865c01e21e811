ptc_add_test(fuse_test SOURCES mount_test.cc LINKS ptc_fuse)
