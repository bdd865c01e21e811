# Each folder may link only to those above it.
add_subdirectory(base)
add_subdirectory(store)
add_subdirectory(access)
add_subdirectory(catalog)
add_subdirectory(cluster)
add_subdirectory(transport)
add_subdirectory(dataset)
add_subdirectory(job)
add_subdirectory(checkpoint)
add_subdirectory(inspection)
add_subdirectory(rpc)

add_executable(ptcd daemon.cc log.cc main.cc options.cc)
target_link_libraries(ptcd PRIVATE ptc_address ptc_grpc_log ptc_rpc ptc_tls CLI11::CLI11
  nlohmann_json::nlohmann_json PkgConfig::SYSTEMD spdlog::spdlog)
