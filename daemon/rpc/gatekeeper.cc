#include "daemon/rpc/gatekeeper.h"

#include "daemon/transport/peer_client.h"

namespace ptc {
namespace {

std::string Header(const grpc::ServerContext& context, const char* name) {
  const auto it = context.client_metadata().find(name);
  if (it == context.client_metadata().end()) return "";
  return {it->second.data(), it->second.size()};
}

// In a time that does not tell where they differ.
bool SecretsEqual(const std::string& a, const std::string& b) {
  if (a.size() != b.size()) return false;
  int difference = 0;
  for (size_t i = 0; i < a.size(); ++i) difference |= a[i] ^ b[i];
  return difference == 0;
}

}  // namespace

absl::Status Gatekeeper::Admit(const grpc::ServerContext& context) const {
  if (!token_.empty() && !context.peer().starts_with("fd:") &&
      !SecretsEqual(Header(context, kTokenHeader), "Bearer " + token_)) {
    return absl::UnauthenticatedError(
        "a TCP caller needs the cluster's token, which is in the file `token` in a daemon's --dir");
  }
  if (const std::string meant = Header(context, kNodeHeader); !meant.empty() && meant != node_) {
    return absl::UnavailableError("its address is now that of node '" + node_ + "'");
  }
  return absl::OkStatus();
}

grpc::Status Gatekeeper::Run(const grpc::ServerContext& context,
                             absl::FunctionRef<absl::Status()> handler) const {
  // gRPC drops a status that does not fit its metadata.
  constexpr size_t kMaxErrorBytes = 2000;
  absl::Status status = Admit(context);
  if (status.ok()) status = handler();
  return {static_cast<grpc::StatusCode>(status.code()),
          std::string(status.message().substr(0, kMaxErrorBytes))};
}

}  // namespace ptc
