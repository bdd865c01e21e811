// Runs ptcd's control plane on simulated time, network and catalog. docs/simulation.md explains it.
#pragma once

#include <cstdint>
#include <string>

#include "spdlog/common.h"
#include "tests/sim/world.h"

namespace ptc::sim {

struct Options {
  // Decides the cluster, the job, the faults and the order of all threads.
  uint64_t seed = 0;
  // How many faults and requests there are at most, besides the faults of single messages.
  int strikes = 30;
  // What the daemons and the simulation log, to standard error.
  spdlog::level::level_enum log_level = spdlog::level::off;
};

struct Outcome {
  // Empty if every check has held.
  std::string failure;
  Counts counts;
  absl::Duration simulated_time;
  // Equal for two runs only if they went the same way.
  uint64_t fingerprint = 0;
};

Outcome Simulate(const Options& options);

}  // namespace ptc::sim
