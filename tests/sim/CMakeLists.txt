add_library(ptc_simulation STATIC
  catalog.cc
  checker.cc
  cluster.cc
  daemon.cc
  faults.cc
  launcher.cc
  machine.cc
  network.cc
  peers.cc
  pipe.cc
  scheduler.cc
  simulation.cc
  training.cc
  worker.cc
)
target_link_libraries(ptc_simulation PUBLIC ptc_checkpoint ptc_worker spdlog::spdlog)

ptc_add_test(sim_test SOURCES scheduler_test.cc simulation_test.cc LINKS ptc_simulation)

add_executable(ptc_sim main.cc)
target_link_libraries(ptc_sim PRIVATE ptc_simulation CLI11::CLI11)
set_target_properties(ptc_sim PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
