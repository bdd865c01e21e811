#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "tests/sim/launcher.h"

namespace ptc::sim {

// Machines, each with a daemon and a launcher, and their catalog.
class Cluster {
 public:
  struct Member {
    std::unique_ptr<Machine> machine;
    std::unique_ptr<Launcher> launcher;
    // When the last fault of the machine, its daemon or its links ends.
    Instant troubled_until;
  };

  Cluster(World& world, Network& network, MemoryCatalog& catalog, Training& training,
          const std::vector<std::string>& names);
  ~Cluster();

  // By name.
  std::map<std::string, Member>& members() { return members_; }
  Member& AnyMember();

  // Has `call` run in the daemon of a random machine, as the handler of a client's call does.
  absl::Status CallAnyDaemon(absl::FunctionRef<absl::Status(Daemon&)> call);

 private:
  // Messages that are on their way outlive the cluster, and then find no one.
  const std::shared_ptr<bool> running_ = std::make_shared<bool>(true);
  const Surroundings around_;
  std::map<std::string, Member> members_;
  Notification closing_;
  Thread lease_keeper_;
};

}  // namespace ptc::sim
