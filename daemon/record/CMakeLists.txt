add_library(ptc_record STATIC
  orders.cc
  retention.cc
  transitions.cc
)
target_link_libraries(ptc_record PUBLIC ptc_base ptc_daemon_proto ptc_worker_proto
  PRIVATE ptc_address ptc_plan_message)
