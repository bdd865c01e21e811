#include "tests/sim/cluster.h"

#include <iterator>

namespace ptc::sim {

Cluster::Cluster(World& world, Network& network, MemoryCatalog& catalog, Training& training,
                 const std::vector<std::string>& names)
    : around_{world, network, catalog,
              [this, running = running_](const std::string& node) {
                if (!*running) return Host{std::make_shared<Process>()};
                const Machine& machine = *members_.at(node).machine;
                return Host{machine.process(), machine.daemon()};
              }},
      lease_keeper_([this] {
        while (!closing_.Wait(absl::Milliseconds(250))) around_.catalog.ExpireLeases();
      }) {
  for (const std::string& name : names) {
    Member& member = members_[name];
    member.machine = std::make_unique<Machine>(around_, name);
    member.launcher = std::make_unique<Launcher>(world, *member.machine, training);
  }
}

Cluster::~Cluster() {
  *running_ = false;
  closing_.Notify();
}

Cluster::Member& Cluster::AnyMember() {
  return std::next(members_.begin(), around_.world.scheduler.Below(std::ssize(members_)))->second;
}

absl::Status Cluster::CallAnyDaemon(absl::FunctionRef<absl::Status(Daemon&)> call) {
  const Machine& machine = *AnyMember().machine;
  absl::Status status = absl::UnavailableError("no daemon runs");
  Thread([&] {
    around_.world.scheduler.Enter(machine.process());
    if (const std::shared_ptr<Daemon> daemon = machine.daemon()) status = call(*daemon);
  }).Join();
  return status;
}

}  // namespace ptc::sim
