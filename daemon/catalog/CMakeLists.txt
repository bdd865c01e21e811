add_library(ptc_catalog STATIC
  catalog.cc change_signal.cc etcd_catalog.cc etcd_client.cc etcd_compactor.cc etcd_endpoint.cc
  rules.cc sqlite_catalog.cc sqlite_connection.cc sqlite_schema.cc)
target_link_libraries(ptc_catalog PUBLIC ptc_absl
  PRIVATE ptc_address ptc_etcd_grpc ptc_tls SQLite::SQLite3)
