#pragma once

#include <functional>
#include <memory>
#include <set>
#include <string>

#include "daemon/base/call_context.h"
#include "daemon/cluster/membership.h"
#include "daemon/wire/peers.h"
#include "tests/sim/network.h"

namespace ptc::sim {

// What answers the calls of other nodes.
class Server {
 public:
  virtual ~Server() = default;

  // False once its process has died, or has begun to shut down.
  virtual bool serving() const = 0;
  // The serialized reply; of a stream, the last.
  virtual absl::StatusOr<std::string> Serve(const std::string& path, const std::string& request,
                                            const CallContext& call_context) = 0;
};

// What is at a node's address.
struct Host {
  std::shared_ptr<Process> process;
  // Null while no daemon runs.
  std::shared_ptr<Server> server;
};
using Hosts = std::function<Host(const std::string& node)>;

// Calls over the simulated network. It fails as PeerClient does.
class SimulatedPeers : public Peers {
 public:
  SimulatedPeers(World& world, Network& network, Hosts hosts, const Membership& membership,
                 std::string machine)
      : world_(world),
        network_(network),
        hosts_(std::move(hosts)),
        membership_(membership),
        machine_(std::move(machine)) {}

  void Shutdown() { shut_down_ = true; }

  absl::Status Send(const std::string& node, const char* path, const Message& request, Parser parse,
                    const CallLimits& limits) override;
  absl::Status Stream(const std::string& node, const char* path, const Message& request,
                      Parser parse, const CallLimits& limits) override;
  bool IsSilent(const std::string& node, const std::string& address, absl::Duration time) override;

 private:
  struct Exchange;

  absl::Status Complete(const std::string& node, const char* path, const Message& request,
                        Parser parse, const CallLimits& limits);
  // Sends the request on its way, `lag` from now.
  std::shared_ptr<Exchange> Begin(const std::string& node, const char* path, const Message& request,
                                  absl::Duration lag);
  absl::StatusOr<std::string> AwaitReply(const std::string& node, Exchange& exchange,
                                         const CallLimits& limits);

  World& world_;
  Network& network_;
  const Hosts hosts_;
  const Membership& membership_;
  const std::string machine_;
  // The nodes whose address it has looked up.
  std::set<std::string> connected_;
  bool shut_down_ = false;
};

}  // namespace ptc::sim
