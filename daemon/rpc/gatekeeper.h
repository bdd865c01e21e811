// What every handler shares: who may call, and how results become gRPC's.
#pragma once

#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "daemon/access/credentials.h"
#include "daemon/access/roles.h"
#include "grpcpp/server_context.h"

namespace ptc {

class JobTable;

// Lets in administrators, among them other daemons. A handler that is for anyone else says so.
class Gatekeeper {
 public:
  // How callers are known.
  struct Door {
    enum Kind { kUnixSocket, kCertificate, kToken, kOpen };
    Kind kind = kCertificate;
    // Of all callers at a Unix socket.
    Credentials user;
    std::string token;
  };

  // `jobs` and `roles` outlive it.
  Gatekeeper(JobTable& jobs, const Roles& roles, Door door)
      : jobs_(jobs), roles_(roles), door_(std::move(door)) {}

  // One that also lets in the owner of a job, or of an operation's job.
  Gatekeeper OrOwnerOf(const std::string& job) const;
  Gatekeeper OrOwnerOfOperation(const std::string& id) const;
  // One that lets in every user. The handler then tells them apart, with Identify.
  Gatekeeper OrAnyUser() const;

  absl::StatusOr<Caller> Identify(const grpc::ServerContext& context) const;
  // The owner of a job that the caller creates, for itself or for the `wanted` user. The groups
  // are known only if the owner itself calls, at the Unix socket.
  absl::StatusOr<Credentials> OwnerOfNewJob(const grpc::ServerContext& context,
                                            std::optional<uid_t> wanted) const;

  // Runs `handler` if the caller is let in.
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

  JobTable& jobs_;
  const Roles& roles_;
  Door door_;
  std::optional<std::string> job_;
  bool any_user_ = false;
};

}  // namespace ptc
