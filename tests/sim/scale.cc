// Takes one large job through a save, a late rank, a rescale, the loss of a machine and its end, on
// simulated time. Prints what each costs, and fails if a target is missed.
#include <sys/resource.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "daemon/admin/operations.h"
#include "daemon/cluster/job_keys.h"
#include "daemon/cluster/record_format.h"
#include "daemon/record/queries.h"
#include "daemon/record/retention.h"
#include "tests/sim/cluster.h"
#include <CLI/CLI.hpp>

namespace ptc::sim {
namespace {

constexpr absl::Duration kPauseTarget = absl::Seconds(1);
constexpr absl::Duration kRecoveryTarget = absl::Seconds(2);
constexpr int64_t kRecordTargetBytes = 16 << 10;
constexpr int kRowsPerRank = 64;

struct Size {
  int nodes = 2000;
  int ranks_per_node = 8;
};

// As a cloud names them, with 20 to 30 characters.
std::vector<std::string> NamesOf(int nodes) {
  std::vector<std::string> names(nodes);
  for (int i = 0; i < nodes; ++i) {
    names[i] = absl::StrFormat("ip-10-%d-%d-%d.ec2.internal", i % 7, i / 250, i * 37 % 250);
  }
  return names;
}

class Trial {
 public:
  Trial(World& world, Size size)
      : world_(world),
        size_(size),
        names_(NamesOf(size.nodes)),
        training_{.model = {"dp", size.nodes * size.ranks_per_node * kRowsPerRank},
                  .start_time = absl::ZeroDuration(),
                  .step_time = absl::Seconds(2)},
        cluster_(world, network_, catalog_, training_, names_) {
    catalog_.set_observer(std::bind_front(&Trial::AfterWrite, this));
    training_.on_load = [this](int64_t generation, auto) {
      ++loads_[generation];
      last_load_ = Now();
    };
  }

  void Run() {
    absl::PrintF("%-28s %8s %8s %8s %12s %10s %12s\n", "", "reads", "writes", "events",
                 "etcd bytes", "peer calls", "peer bytes");
    Create();
    Rescale();
    AwaitProtectedSave();
    Count("a save, with its copies", [&] { AwaitProtectedSave(); });
    WaitForLateRank();
    LoseCoordinator();
    Finish();
    absl::PrintF("largest record  %d bytes\n", record_bytes_);
    if (record_bytes_ >= kRecordTargetBytes) world_.Fail("the record is too large");
  }

 private:
  void AfterWrite(const Catalog::Transaction& transaction) {
    for (const Catalog::Put& put : transaction.puts) {
      if (!put.key.starts_with(kJobsPrefix)) continue;
      record_bytes_ = std::max(record_bytes_, std::ssize(put.value));
      job_ = DecodeRecord(catalog_, {put.key, put.value}, {}).value().value().record;
      spdlog::debug("generation {}, rescale state {}, {} snapshots, {} pins",
                    job_.generation().number(),
                    v1::Operation::State_Name(job_.rescale().operation().state()),
                    job_.snapshots_size(), job_.pins_size());
    }
    for (const Catalog::Delete& deletion : transaction.deletes) {
      if (deletion.key.starts_with("ptc/alive/")) died_ = Now();
    }
  }

  void Await(const std::string& what, absl::FunctionRef<bool()> done) {
    const Instant limit = Now() + absl::Seconds(60);
    while (world_.failure.empty() && !done()) {
      if (Now() > limit) world_.Fail("waited a minute for " + what);
      Sleep(absl::Milliseconds(1));
    }
  }

  void AwaitLoads(int64_t generation) {
    Await("the workers' loads", [&] {
      return job_.generation().number() == generation &&
             loads_[generation] == job_.generation().data_size();
    });
  }

  // Returns when the catalog has fallen quiet after the next save.
  void AwaitProtectedSave() {
    const SnapshotId last = job_.snapshots().empty() ? SnapshotId() : IdOf(*FindSnapshot(job_));
    Await("a save with copies", [&] {
      return job_.snapshots_size() == 1 && IdOf(job_.snapshots(0)) > last &&
             job_.snapshots(0).copies() == kDefaultCopies && job_.pins().empty();
    });
    Sleep(absl::Milliseconds(200));
  }

  // Prints the traffic during `action`, and returns how many reads that has.
  int64_t Count(const char* what, absl::FunctionRef<void()> action) {
    Counts before = world_.counts;
    action();
    const auto of = [&](const char* name) { return world_.counts[name] - before[name]; };
    absl::PrintF("%-28s %8d %8d %8d %12d %10d %12d\n", what, of("catalog: reads"),
                 of("catalog: writes"), of("catalog: events"), of("catalog: bytes sent"),
                 of("peers: calls"), of("peers: bytes"));
    std::fflush(stdout);
    return of("catalog: reads");
  }

  void Time(const char* what, absl::Duration time, absl::Duration target) {
    absl::PrintF("%s  %.3f s\n", what, absl::ToDoubleSeconds(time));
    std::fflush(stdout);
    if (time >= target) world_.Fail(absl::StrCat("too long: ", what));
  }

  template <typename Request>
  Request On(int nodes) const {
    std::vector<std::string> devices(nodes);
    for (int i = 0; i < nodes; ++i) {
      devices[i] = absl::StrCat(names_[i], ":0-", size_.ranks_per_node - 1);
    }
    Request request;
    request.set_job(kJob);
    request.set_devices(absl::StrJoin(devices, ","));
    request.set_mesh(absl::StrCat("dp=", nodes * size_.ranks_per_node));
    return request;
  }

  void Ask(absl::FunctionRef<absl::Status(Daemon&)> call) {
    const absl::Status status = cluster_.CallAnyDaemon(call);
    if (!status.ok()) world_.Fail(status.ToString());
  }

  void Create() {
    Await("the nodes to join",
          [&] { return catalog_.List("ptc/alive/")->entries.size() == names_.size(); });
    Sleep(absl::Seconds(1));
    auto request = On<v1::CreateJobRequest>(size_.nodes - std::max(1, size_.nodes / 20));
    request.set_spec(training_.model.Spec());
    request.mutable_policy()->set_on_node_loss(v1::JobPolicy::SHRINK);
    Ask([&](Daemon& daemon) {
      const CallContext call_context{Instant::InfiniteFuture()};
      return daemon.checkpoints().CreateJob(request, {geteuid()}, call_context).status();
    });
    AwaitProtectedSave();
  }

  // Every rank's rows change, so nearly every node sends and receives.
  void Rescale() {
    Count("a rescale onto all nodes", [&] {
      const auto request = On<v1::RescaleRequest>(size_.nodes);
      Ask([&](Daemon& daemon) { return StartRescale(daemon.jobs(), request).status(); });
      AwaitLoads(2);
    });
    Time("pause, from the first stop to the last load",
         last_load_ - training_.first_stop.value_or(Instant()), kPauseTarget);
  }

  void WaitForLateRank() {
    training_.lateness = absl::Seconds(6);
    Sleep(training_.step_time + absl::Milliseconds(500));
    training_.lateness = absl::ZeroDuration();
    if (Count("3 s of waiting for a rank", [] { Sleep(absl::Seconds(3)); }) > 0) {
      world_.Fail("waiting costs reads");
    }
    AwaitProtectedSave();
  }

  void LoseCoordinator() {
    if (!world_.failure.empty()) return;
    const std::string lost = catalog_.Get(CoordinatorKey(job_.uid())).value().value().value;
    // The worst moment: the others' reports of a save are about to go to it.
    const Collective& ranks = *training_.collectives.at(job_.generation().number());
    Await("a step", [&, step = ranks.step()] { return ranks.step() > step; });
    const Instant never = Now() + absl::Hours(1);
    Cluster::Member& member = cluster_.members().at(lost);
    member.launcher->Kill(never);
    member.machine->Wipe(never);
    for (const std::string& name : names_) network_.Cut(name, lost, never);
    Await("its lease to run out", [&] { return died_.has_value(); });
    Count("a recovery", [&] { AwaitLoads(job_.generation().number() + 1); });
    Time("recovery, from the end of the lease to the last load",
         last_load_ - died_.value_or(Instant()), kRecoveryTarget);
  }

  void Finish() {
    training_.last_step = job_.generation().start_step() + 1;
    Count("a last save, and the end", [&] {
      Await("the job to finish", [&] { return job_.generation().launch().finished(); });
    });
  }

  World& world_;
  const Size size_;
  const std::vector<std::string> names_;
  Network network_{world_};
  MemoryCatalog catalog_;
  Training training_;
  Cluster cluster_;

  v1::JobRecord job_;
  int64_t record_bytes_ = 0;
  // By generation.
  std::map<int64_t, int> loads_;
  Instant last_load_;
  std::optional<Instant> died_;
};

}  // namespace
}  // namespace ptc::sim

int main(int argc, char** argv) try {
  ptc::sim::Size size;
  uint64_t seed = 1;
  bool verbose = false;
  CLI::App app("Simulates a large ptcd cluster, and prints what its control plane costs");
  app.add_option("--nodes", size.nodes)->check(CLI::Range(3, 2000))->capture_default_str();
  app.add_option("--ranks", size.ranks_per_node, "On each node")
      ->check(CLI::Range(1, 8))
      ->capture_default_str();
  app.add_option("--seed", seed);
  app.add_flag("-v", verbose, "Show the logs");
  CLI11_PARSE(app, argc, argv);

  // Each node keeps its arena's folder open.
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);

  ptc::sim::World world(seed, verbose ? spdlog::level::debug : spdlog::level::critical);
  world.scheduler.Run([&] {
    ptc::sim::Trial trial(world, size);
    trial.Run();
    // Stopping the daemons one by one would take longer than all the rest.
    std::filesystem::remove_all(world.dir);
    std::fflush(stdout);
    std::_Exit(world.failure.empty() ? 0 : 1);
  });
  return 1;
} catch (const std::exception& error) {
  absl::FPrintF(stderr, "ptc_sim_scale: %s\n", error.what());
  return 2;
}
