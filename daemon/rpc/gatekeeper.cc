#include "daemon/rpc/gatekeeper.h"

#include "absl/strings/str_format.h"
#include "daemon/access/token.h"
#include "daemon/access/unix_user.h"
#include "daemon/node/conditions.h"
#include "daemon/node/job_table.h"
#include "daemon/wire/peer_client.h"
#include "daemon/worker/job_access.h"
#include "grpc/grpc_security_constants.h"
#include "ptc/status.h"

namespace ptc {
namespace {

std::string Header(const grpc::ServerContext& context, const char* name) {
  const auto it = context.client_metadata().find(name);
  if (it == context.client_metadata().end()) return "";
  return {it->second.data(), it->second.size()};
}

std::string CommonName(const grpc::ServerContext& context) {
  const std::shared_ptr<const grpc::AuthContext> known = context.auth_context();
  if (known == nullptr) return "";
  const std::vector<grpc::string_ref> names = known->FindPropertyValues(GRPC_X509_CN_PROPERTY_NAME);
  return names.size() == 1 ? std::string(names[0].data(), names[0].size()) : "";
}

absl::Status NotAdmin(const Caller& caller, const char* deed) {
  return absl::PermissionDeniedError(
      absl::StrFormat("only an administrator may %s, and ptcd's --admin does not name %s", deed,
                      DescribeUser(caller.uid)));
}

}  // namespace

absl::StatusOr<Credentials> Gatekeeper::OwnerOfNewJob(const grpc::ServerContext& context,
                                                      std::optional<uid_t> wanted) const {
  PTC_ASSIGN_OR_RETURN(const Caller caller, Identify(context));
  Credentials owner{.uid = wanted.value_or(caller.uid)};
  if (owner.uid != caller.uid && !caller.admin) {
    return NotAdmin(caller, "create a job for another user");
  }
  if (door_.kind == Door::kUnixSocket && door_.user.uid == owner.uid) owner = door_.user;
  PTC_RETURN_IF_ERROR(UnixUser::Of(owner).status());
  return owner;
}

Gatekeeper Gatekeeper::OrOwnerOf(const std::string& job) const {
  Gatekeeper wider = *this;
  wider.job_ = job;
  return wider;
}

Gatekeeper Gatekeeper::OrOwnerOfOperation(const std::string& id) const {
  // An id is "JOB/UID/NUMBER". The handler refuses any other.
  const std::string job = id.substr(0, id.find('/'));
  return job != id && CheckName("job", job).ok() ? OrOwnerOf(job) : *this;
}

Gatekeeper Gatekeeper::OrAnyUser() const {
  Gatekeeper wider = *this;
  wider.any_user_ = true;
  return wider;
}

absl::StatusOr<Caller> Gatekeeper::Identify(const grpc::ServerContext& context) const {
  if (door_.kind == Door::kUnixSocket) return roles_.OfUser(door_.user.uid);
  if (door_.kind == Door::kCertificate) return roles_.OfCertificate(CommonName(context));
  if (door_.kind == Door::kOpen ||
      SecretsEqual(Header(context, kTokenHeader), "Bearer " + door_.token)) {
    return Roles::Daemon();
  }
  return absl::UnauthenticatedError(
      "a TCP caller needs the cluster's token, which is in the file `token` in a daemon's --dir");
}

absl::Status Gatekeeper::Admit(const grpc::ServerContext& context) const {
  PTC_ASSIGN_OR_RETURN(const Caller caller, Identify(context));
  const std::string& node = jobs_.node().name;
  if (const std::string meant = Header(context, kNodeHeader); !meant.empty() && meant != node) {
    return absl::UnavailableError("its address is now that of node '" + node + "'");
  }
  if (job_) return CheckMayUse(jobs_, caller, *job_);
  return caller.admin || any_user_ ? absl::OkStatus() : NotAdmin(caller, "make this call");
}

grpc::Status Gatekeeper::Run(const grpc::ServerContext& context,
                             absl::FunctionRef<absl::Status()> handler) const {
  // gRPC drops a status that does not fit its metadata.
  constexpr size_t kMaxErrorBytes = 2000;
  absl::Status status = Admit(context);
  if (status.ok()) status = WithCatalogRemedy(handler());
  return {static_cast<grpc::StatusCode>(status.code()),
          std::string(status.message().substr(0, kMaxErrorBytes))};
}

}  // namespace ptc
