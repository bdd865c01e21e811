add_executable(ptcctl
  checkpoint_client.cc
  checkpoint_commands.cc
  checkpoint_progress.cc
  command.cc
  dataset_command.cc
  dataset_output.cc
  follow_operation.cc
  indexing_bar.cc
  job_command.cc
  main.cc
  node_command.cc
  output.cc
  plan_command.cc
  plan_output.cc
  read_file.cc
  rescale_command.cc
  scheduler_client.cc
  spec_file.cc
)
target_link_libraries(ptcctl PRIVATE
  ptc_checkpoint_grpc ptc_plan_message ptc_scheduler_grpc ptc_tls
  CLI11::CLI11 nlohmann_json::nlohmann_json)
# Its time is spent in ptc/ and in waiting; optimising it would only slow the build.
target_compile_options(ptcctl PRIVATE -O0)
