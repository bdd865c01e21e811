add_library(ptc_peer_client STATIC
  peer_client.cc
)
target_link_libraries(ptc_peer_client PUBLIC ptc_base ptc_daemon_proto
  PRIVATE ptc_tls PkgConfig::GRPC)
