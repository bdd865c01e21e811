#pragma once

#include <memory>
#include <string>

#include "absl/synchronization/mutex.h"
#include "daemon/catalog/rules.h"
#include "etcd/etcd.grpc.pb.h"
#include "grpcpp/channel.h"
#include "grpcpp/security/credentials.h"

namespace ptc {

// One HOST:PORT of etcd, behind which there may be several members: a name can have several
// addresses, and a load balancer gives each connection to any of its members. A member that is cut
// off from the others keeps its connections open, so gRPC alone would never leave it. Thread-safe.
class EtcdEndpoint {
 public:
  // A channel that calls may go on using after the endpoint has replaced it.
  struct Link {
    std::shared_ptr<grpc::Channel> channel;
    // It goes to one of the name's addresses. Otherwise calls take turns among all of them.
    bool pinned = false;
    // Until then, the addresses that have yet to connect deserve their turn.
    Deadline trial_end;
    std::unique_ptr<etcdserverpb::KV::Stub> kv = etcdserverpb::KV::NewStub(channel);
    std::unique_ptr<etcdserverpb::Lease::Stub> lease = etcdserverpb::Lease::NewStub(channel);
    std::unique_ptr<etcdserverpb::Maintenance::Stub> maintenance =
        etcdserverpb::Maintenance::NewStub(channel);
    std::unique_ptr<etcdserverpb::Watch::Stub> watch = etcdserverpb::Watch::NewStub(channel);
  };

  EtcdEndpoint(std::string name, std::shared_ptr<grpc::ChannelCredentials> credentials);

  const std::string& name() const { return name_; }
  // The one for the next call.
  std::shared_ptr<const Link> link() const;

  // How a call on `used` went. `peer` is as in ClientContext::peer, and empty without a connection.
  // A failure leads to new connections. If another address then answers, calls stay with that one.
  void NoteFailure(const Link& used, const std::string& peer);
  void NoteSuccess(const Link& used, const std::string& peer);

 private:
  // To all of the name's addresses, if `peer` is empty.
  std::shared_ptr<const Link> NewLink(const std::string& peer) const;

  const std::string name_;
  const std::shared_ptr<grpc::ChannelCredentials> credentials_;
  mutable absl::Mutex mutex_;
  std::shared_ptr<const Link> link_ ABSL_GUARDED_BY(mutex_);
  std::string failed_peer_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ptc
