// Runs the simulation for some seeds, and prints what has happened in them.
#include "absl/strings/str_format.h"
#include "tests/sim/simulation.h"
#include <CLI/CLI.hpp>

int main(int argc, char** argv) try {
  ptc::sim::Options options;
  uint64_t count = 1;
  int verbosity = 0;
  CLI::App app("Simulates a ptcd cluster under faults");
  app.add_option("--seed", options.seed, "The first seed")->required();
  app.add_option("--count", count, "How many seeds to run");
  app.add_option("--strikes", options.strikes, "Faults and requests in each run");
  app.add_flag("-v", verbosity, "Show the logs; twice, each version of the job's record too");
  CLI11_PARSE(app, argc, argv);
  if (verbosity > 0)
    options.log_level = verbosity == 1 ? spdlog::level::info : spdlog::level::debug;

  ptc::sim::Counts counts;
  int failures = 0;
  for (uint64_t i = 0; i < count; ++i, ++options.seed) {
    const ptc::sim::Outcome outcome = ptc::sim::Simulate(options);
    for (const auto& [name, number] : outcome.counts) counts[name] += number;
    counts["simulated seconds"] += absl::ToInt64Seconds(outcome.simulated_time);
    if (count == 1) absl::PrintF("fingerprint %016x\n", outcome.fingerprint);
    if (outcome.failure.empty()) continue;
    ++failures;
    absl::PrintF("seed %d: %s\n", options.seed, outcome.failure);
    std::fflush(stdout);
  }
  for (const auto& [name, number] : counts) absl::PrintF("%12d  %s\n", number, name);
  absl::PrintF("%d of %d seeds failed\n", failures, count);
  return failures == 0 ? 0 : 1;
} catch (const std::exception& error) {
  absl::FPrintF(stderr, "ptc_sim: %s\n", error.what());
  return 2;
}
