// How long planning takes, and what layouts add to a save. Each figure is the least processor
// time of three runs, on one thread.

#include <sys/resource.h>

#include <algorithm>
#include <ctime>
#include <iostream>
#include <limits>
#include <numeric>
#include <random>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "ptc/layout/builtin_specs.h"
#include "ptc/plan/planner.h"

namespace ptc {
namespace {

constexpr int kDevicesPerNode = 8;
constexpr int kStages = 16;

double Seconds(absl::FunctionRef<void()> work) {
  std::clock_t best = std::numeric_limits<std::clock_t>::max();
  for (int run = 0; run < 3; ++run) {
    const std::clock_t start = std::clock();
    work();
    best = std::min(best, std::clock() - start);
  }
  return static_cast<double>(best) / CLOCKS_PER_SEC;
}

int64_t PeakMebibytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss / 1024;
}

Mesh MeshOf(const Spec& spec, int dp) {
  return ParseMesh(spec, absl::StrFormat("tp=%d,pp=%d,dp=%d", kDevicesPerNode, kStages, dp))
      .value();
}

std::vector<Device> DevicesOf(const std::vector<int>& nodes, int dp) {
  std::vector<Device> devices(kStages * dp * kDevicesPerNode);
  for (int rank = 0; rank < devices.size(); ++rank) {
    devices[rank] = {absl::StrCat("n", nodes[rank / kDevicesPerNode]), rank % kDevicesPerNode};
  }
  return devices;
}

// The new nodes are a random choice, in a random order. The time includes reading the spec.
void PlanLlama405b(const char* shard, int old_dp, int new_dp) {
  const std::string text = BuiltinSpec(absl::StrCat("llama3-405b,shard=", shard)).value();
  std::vector<int> nodes(kStages * std::max(old_dp, new_dp));
  std::iota(nodes.begin(), nodes.end(), 0);
  const std::vector<Device> before = DevicesOf(nodes, old_dp);
  std::shuffle(nodes.begin(), nodes.end(), std::mt19937(nodes.size()));
  const std::vector<Device> after = DevicesOf(nodes, new_dp);
  Plan plan;
  const double seconds = Seconds([&] {
    const Spec spec = ParseSpec(text).value();
    const Target target{MeshOf(spec, new_dp), after, Placement::kBest, LinkSpeeds{50e9}};
    plan = PlanOffline({spec, MeshOf(spec, old_dp), before}, spec, target).value();
  });
  std::cout << absl::StrFormat("%-8s %4d to %-4d %7d %7.3f %8d %8d %9d %11.3f %7.3f\n", shard,
                               old_dp, new_dp, before.size(), seconds, PeakMebibytes(),
                               plan.network_bytes / 1'000'000'000,
                               plan.full_reload_bytes / 1'000'000'000, *plan.predicted_seconds,
                               *plan.lower_bound_seconds)
            << std::flush;
}

// Eight ranks with 50,000 DTensors each, whose cut along dp has to be learned.
void ManyTensors() {
  constexpr int kTensors = 50'000;
  const Spec spec = ParseSpec(BuiltinSpec("llama").value()).value();
  const Mesh mesh = ParseMesh(spec, "dp=8").value();
  std::vector<Part> parts(mesh.size());
  std::vector<const Part*> pointers;
  double save_seconds = 0;
  for (int rank = 0; rank < mesh.size(); ++rank) {
    std::vector<Array> arrays(kTensors,
                              {"", DType::kF32, {128, 64}, Array::Kind::kStated, {1024, 64}});
    for (int number = 0; number < kTensors; ++number) {
      arrays[number].name = absl::StrFormat("optim.model.layers.%d.q_proj.%d", number % 32, number);
      arrays[number].boxes = {{{rank * 128, 0}, {128, 64}, {0, 0}}};
    }
    save_seconds =
        Seconds([&] { parts[rank] = LayOutSave(spec, mesh, rank, arrays, nullptr).value(); });
    pointers.push_back(&parts[rank]);
  }
  Manifest manifest;
  const double first_seconds =
      Seconds([&] { manifest = Manifest::Build(spec, mesh, pointers, nullptr).value(); });
  const double later_seconds =
      Seconds([&] { manifest = Manifest::Build(spec, mesh, pointers, &manifest).value(); });

  std::vector<Holdings> holdings(mesh.size());
  Target target{ParseMesh(spec, "dp=6").value()};
  for (int rank = 0; rank < mesh.size(); ++rank) {
    holdings[rank].node = absl::StrCat("n", rank);
    for (const Shard& shard : parts[rank].shards) {
      holdings[rank].regions.push_back({*manifest.Find(shard.name), shard.pieces[0].region.box});
    }
    if (rank < target.mesh.size()) target.devices.push_back({holdings[rank].node});
  }
  Plan plan;
  const double plan_seconds =
      Seconds([&] { plan = PlanRescale(spec, manifest, holdings, target).value(); });
  std::cout << absl::StrFormat(
      "\n%d tensors on each of 8 ranks\nlay out one rank's save: %.3f s\n"
      "build the first manifest: %.3f s, a later one: %.3f s\nplan %d transfers to dp=6: %.3f s\n",
      kTensors, save_seconds, first_seconds, later_seconds, plan.transfers.size(), plan_seconds);
}

// A generated spec with a rule for each tensor, whose pattern is `prefix` and the name.
void ManyRules(const char* prefix, int count) {
  std::vector<std::string> rules;
  std::vector<std::string> tensors;
  std::vector<Array> arrays;
  for (int number = 0; number < count; ++number) {
    const std::string name =
        absl::StrFormat("model.layers.%d.part%d.weight", number / 10, number % 10);
    rules.push_back(absl::StrFormat(R"({"match": "%s%s$", "split": [{"axis": "tp", "dim": 0}]})",
                                    prefix, absl::StrReplaceAll(name, {{".", R"(\\.)"}})));
    tensors.push_back(absl::StrFormat(R"({"name": "%s", "dtype": "F32", "shape": [8]})", name));
    arrays.push_back({name, DType::kF32, {4}});
  }
  const std::string text = absl::StrFormat(R"({"rules": [%s], "tensors": [%s]})",
                                           absl::StrJoin(rules, ","), absl::StrJoin(tensors, ","));
  Spec spec;
  const double read_seconds = Seconds([&] { spec = ParseSpec(text).value(); });
  const Origin origin{spec, ParseMesh(spec, "tp=2").value(), ParseDevices("a:0-1").value()};
  const Target target{ParseMesh(spec, "tp=4").value(), ParseDevices("b:0-3").value()};
  Part part;
  const double save_seconds =
      Seconds([&] { part = LayOutSave(spec, origin.mesh, 0, arrays, nullptr).value(); });
  Plan plan;
  const double plan_seconds = Seconds([&] { plan = PlanOffline(origin, spec, target).value(); });
  std::cout << absl::StrFormat("%-8s %5d %7.3f %7.3f %7.3f\n", absl::StrCat(prefix, "NAME$"), count,
                               read_seconds, save_seconds, plan_seconds)
            << std::flush;
}

}  // namespace
}  // namespace ptc

int main() {
  std::cout
      << "Llama 3 405B with Adam, tp=8, pp=16, 8 devices a node, 50 GB/s links. The peak is "
         "the process's so far.\n"
         "shard    dp           devices seconds peak_MiB moved_GB reload_GB predicted_s bound_s\n";
  for (const int scale : {1, 10, 100}) {
    const int larger = (128 * scale + 5) / 10;
    ptc::PlanLlama405b("fsdp", larger, 12 * scale);
    ptc::PlanLlama405b("none", 12 * scale, larger);
    if (scale < 100) ptc::PlanLlama405b("megatron", larger, 12 * scale);
  }
  ptc::ManyTensors();
  std::cout << "\nA rule for each tensor\npattern  rules  read_s  save_s  plan_s\n";
  for (const char* prefix : {"^", "", ".*"}) {
    for (const int count : {400, 4000}) ptc::ManyRules(prefix, count);
  }
  return 0;
}
