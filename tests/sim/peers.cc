#include "tests/sim/peers.h"

#include <algorithm>
#include <optional>

#include "daemon/base/mutex.h"

namespace ptc::sim {
namespace {

// As in PeerClient.
constexpr absl::Duration kCheckInterval = absl::Seconds(1);
constexpr absl::Duration kCheckTime = absl::Seconds(3);
constexpr absl::Duration kHeedInterval = absl::Milliseconds(50);

absl::Status Reset() { return absl::UnavailableError("the connection was reset"); }

// Takes as long as a message does. False if it is lost.
bool Travel(Network& network, const std::string& from, const std::string& to) {
  const std::optional<absl::Duration> time = network.Trip(from, to);
  Sleep(time.value_or(absl::Milliseconds(1)));
  return time.has_value();
}

}  // namespace

struct SimulatedPeers::Exchange {
  Mutex mutex;
  std::optional<absl::StatusOr<std::string>> reply;
  // Its caller no longer waits.
  bool abandoned = false;
};

std::shared_ptr<SimulatedPeers::Exchange> SimulatedPeers::Begin(const std::string& node,
                                                                const char* path,
                                                                const Message& request,
                                                                absl::Duration lag) {
  auto exchange = std::make_shared<Exchange>();
  ++world_.counts["peers: calls"];
  world_.counts["peers: bytes"] += static_cast<int64_t>(request.ByteSizeLong());
  // The call may outlive its caller's daemon.
  auto call = [&world = world_, &network = network_, hosts = hosts_, from = machine_, node, path,
               text = request.SerializeAsString(), lag, exchange] {
    if (lag > absl::ZeroDuration()) Sleep(lag);
    absl::StatusOr<std::string> reply = Reset();
    Host host;
    if (Travel(network, from, node)) {
      host = hosts(node);
      world.scheduler.Enter(host.process);
      if (host.server != nullptr && host.server->serving()) {
        reply = host.server->Serve(
            path, text, {Instant::InfiniteFuture(), [&] { return exchange->abandoned; }});
        if (!host.server->serving()) reply = Reset();
      }
      if (reply.ok()) world.counts["peers: bytes"] += std::ssize(*reply);
      if (!Travel(network, node, from)) reply = Reset();
    }
    const MutexLock lock(&exchange->mutex);
    exchange->reply = std::move(reply);
  };
  world_.scheduler.Detach(std::make_shared<Process>(), std::move(call));
  return exchange;
}

bool SimulatedPeers::IsSilent(const std::string& node, const std::string& /*address*/,
                              absl::Duration time) {
  const Instant until =
      std::max(network_.CutUntil(machine_, node), hosts_(node).process->frozen_until);
  if (until <= Now() + time) return false;
  Sleep(time);
  return true;
}

absl::StatusOr<std::string> SimulatedPeers::AwaitReply(const std::string& node, Exchange& exchange,
                                                       const CallLimits& limits) {
  const Instant deadline = Now() + limits.time;
  const absl::Duration interval =
      limits.abandoned && !limits.watched ? kHeedInterval : kCheckInterval;
  while (true) {
    {
      const MutexLock lock(&exchange.mutex);
      exchange.mutex.Await([&] { return exchange.reply.has_value(); },
                           std::min(interval, deadline - Now()));
    }
    if (shut_down_) return absl::CancelledError("this ptcd is shutting down");
    if (exchange.reply) return *exchange.reply;
    if (Now() >= deadline) return absl::UnavailableError("Deadline Exceeded");
    if (limits.abandoned && limits.abandoned()) return absl::UnavailableError("CANCELLED");
    if (limits.watched && IsSilent(node, /*address=*/"", kCheckTime)) {
      return absl::DeadlineExceededError("it has not answered for 4s");
    }
  }
}

absl::Status SimulatedPeers::Complete(const std::string& node, const char* path,
                                      const Message& request, Parser parse,
                                      const CallLimits& limits) {
  if (!connected_.contains(node)) PTC_RETURN_IF_ERROR(membership_.Address(node).status());
  connected_.insert(node);
  if (shut_down_) return absl::CancelledError("this ptcd is shutting down");
  const std::shared_ptr<Exchange> exchange = Begin(node, path, request, absl::ZeroDuration());
  absl::StatusOr<std::string> reply = AwaitReply(node, *exchange, limits);
  const bool answered = exchange->reply.has_value();
  exchange->abandoned = true;
  if (!shut_down_ && answered &&
      (absl::IsDeadlineExceeded(reply.status()) || absl::IsCancelled(reply.status()))) {
    reply = absl::UnavailableError(reply.status().message());
  }
  if (!answered || absl::IsUnavailable(reply.status())) connected_.erase(node);
  PTC_RETURN_IF_ERROR(reply.status());
  google::protobuf::io::CodedInputStream input(reinterpret_cast<const uint8_t*>(reply->data()),
                                               static_cast<int>(reply->size()));
  return parse(input) ? absl::OkStatus() : absl::UnavailableError("a reply was damaged");
}

absl::Status SimulatedPeers::Send(const std::string& node, const char* path, const Message& request,
                                  Parser parse, const CallLimits& limits) {
  if (!shut_down_ && network_.Duplicates()) {
    Begin(node, path, request, world_.scheduler.Between(absl::ZeroDuration(), absl::Seconds(1)));
  }
  return WithContext(Complete(node, path, request, parse, limits), "node '" + node + "'");
}

absl::Status SimulatedPeers::Stream(const std::string& node, const char* path,
                                    const Message& request, Parser parse,
                                    const CallLimits& limits) {
  return WithContext(Complete(node, path, request, parse, limits), "node '" + node + "'");
}

}  // namespace ptc::sim
