#include "daemon/catalog/etcd_endpoint.h"

#include <utility>

#include "grpcpp/create_channel.h"

namespace ptc {
namespace {

// Also limits how fast nodes reconnect while etcd elects a leader, when every member refuses calls.
constexpr absl::Duration kTrial = absl::Milliseconds(500);

}  // namespace

EtcdEndpoint::EtcdEndpoint(std::string name, std::shared_ptr<grpc::ChannelCredentials> credentials)
    : name_(std::move(name)), credentials_(std::move(credentials)), link_(NewLink("")) {}

std::shared_ptr<const EtcdEndpoint::Link> EtcdEndpoint::NewLink(const std::string& peer) const {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetLoadBalancingPolicyName("round_robin");
  // The name that etcd's certificate must have, whichever address is called.
  arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, name_);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 500);
  // Despite its name, the time that one attempt to connect may take.
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, 3000);
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
  // By default etcd hangs up on a client that pings more than every 5 s.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 10000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 5000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  const std::string target = peer.empty() ? "dns:///" + name_ : peer;
  return std::make_shared<Link>(Link{grpc::CreateCustomChannel(target, credentials_, arguments),
                                     !peer.empty(), DeadlineIn(kTrial)});
}

std::shared_ptr<const EtcdEndpoint::Link> EtcdEndpoint::link() const {
  const absl::MutexLock lock(&mutex_);
  return link_;
}

void EtcdEndpoint::NoteFailure(const Link& used, const std::string& peer) {
  const absl::MutexLock lock(&mutex_);
  if (&used != link_.get()) return;
  if (!peer.empty()) failed_peer_ = peer;
  // A channel that has no connection tries all addresses by itself.
  if (used.pinned || (!peer.empty() && TimeLeft(used.trial_end) < absl::ZeroDuration())) {
    link_ = NewLink("");
  }
}

void EtcdEndpoint::NoteSuccess(const Link& used, const std::string& peer) {
  const absl::MutexLock lock(&mutex_);
  if (&used == link_.get() && !used.pinned && !failed_peer_.empty() && peer != failed_peer_) {
    link_ = NewLink(peer);
  }
}

}  // namespace ptc
