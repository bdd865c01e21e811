// What every gRPC handler shares: who may call, and how results become gRPC's.
#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "grpcpp/server_context.h"

namespace ptc {

class Gatekeeper {
 public:
  // With an empty token, anyone may call.
  Gatekeeper(std::string node, std::string token)
      : node_(std::move(node)), token_(std::move(token)) {}

  // Runs `handler` if the caller came through the Unix socket or has the token.
  grpc::Status Run(const grpc::ServerContext& context,
                   absl::FunctionRef<absl::Status()> handler) const;

  // The same, for a handler that returns the reply.
  template <typename Reply, typename Handler>
  grpc::Status Answer(const grpc::ServerContext& context, Reply& reply, Handler handler) const {
    return Run(context, [&] {
      absl::StatusOr<Reply> result = handler();
      if (result.ok()) reply = std::move(*result);
      return result.status();
    });
  }

 private:
  absl::Status Admit(const grpc::ServerContext& context) const;

  const std::string node_;
  const std::string token_;
};

}  // namespace ptc
