ptc_add_test(catalog_test
  SOURCES contract_test.cc etcd_catalog_test.cc etcd_cluster.cc etcd_compactor_test.cc
    etcd_refusal_test.cc
  LINKS ptc_catalog ptc_etcd_grpc)
# Apart from the others because it forks, which a process that has used gRPC must not.
ptc_add_test(sqlite_catalog_test SOURCES sqlite_catalog_test.cc LINKS ptc_catalog)
