add_library(ptc_rpc STATIC
  checkpoint_services.cc
  chunk_service.cc
  dataset_peer_service.cc
  gatekeeper.cc
  grpc_server.cc
  inspection_service.cc
  local_socket.cc
  nccl_peer_service.cc
  peer_service.cc
  scheduler_service.cc
  tcp_listener.cc
)
target_link_libraries(ptc_rpc PUBLIC ptc_access ptc_checkpoint ptc_dataset_peers ptc_inspection
         ptc_nccl_transport ptc_worker
  PRIVATE ptc_checkpoint_grpc ptc_checkpoint_peer_grpc ptc_dataset_grpc ptc_inspection_grpc
          ptc_address ptc_nccl_grpc ptc_peer_grpc
          ptc_scheduler_grpc ptc_tls ptc_worker_proto spdlog::spdlog ${GRPC_REFLECTION})
