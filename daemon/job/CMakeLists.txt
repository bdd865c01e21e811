add_library(ptc_job STATIC
  administration.cc
  attach.cc
  attachment.cc
  committer.cc
  inventory.cc
  job_table.cc
  job_view.cc
  loader.cc
  local_job.cc
  mounted_jobs.cc
  operations.cc
  part_layout.cc
  pin.cc
  planning.cc
  probes.cc
  receiver.cc
  rescale.cc
  rescaler.cc
  sealer.cc
  stop_gate.cc
  stop_verdict.cc
  transitions.cc
)
target_link_libraries(ptc_job PUBLIC ptc_cluster ptc_dataset ptc_plan_message ptc_transport PRIVATE spdlog::spdlog)
