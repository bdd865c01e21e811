add_library(ptc_transport STATIC
  chunk.cc
  fetch.cc
  grpc_transport.cc
  inbox.cc
  peer_client.cc
)
target_link_libraries(ptc_transport PUBLIC ptc_store PRIVATE ptc_peer_grpc ptc_tls spdlog::spdlog)
