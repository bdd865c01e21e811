#pragma once

#include <functional>
#include <memory>
#include <string>

#include "daemon/wire/peers.h"

namespace ptc {

// The metadata of a call: "Bearer TOKEN", and the node that the caller means to reach.
inline constexpr char kTokenHeader[] = "authorization";
inline constexpr char kNodeHeader[] = "ptc-node";
inline constexpr int kMaxMessageBytes = 256 << 20;

// Peers over gRPC.
class PeerClient : public Peers {
 public:
  using Resolver = std::function<absl::StatusOr<std::string>(const std::string& node)>;

  // With a `tls_dir`, as in proto/tls.h, the token is empty.
  PeerClient(Resolver address_of, std::string token, const std::string& tls_dir = "");
  ~PeerClient() override;

  // Fails the calls in progress and all later ones, with Cancelled.
  void Shutdown();

  absl::Status Send(const std::string& node, const char* path, const Message& request, Parser parse,
                    const CallLimits& limits) override;
  absl::Status Stream(const std::string& node, const char* path, const Message& request,
                      Parser parse, const CallLimits& limits) override;
  bool IsSilent(const std::string& node, const std::string& address, absl::Duration time) override;

 private:
  class Channels;
  std::unique_ptr<Channels> channels_;
};

}  // namespace ptc
