#include "daemon/transport/peer_client.h"

#include <array>
#include <atomic>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "grpcpp/create_channel.h"
#include "ptc/status.h"
#include "ptc/v1/peer.grpc.pb.h"

namespace ptc {
namespace {

constexpr absl::Duration kCallTime = absl::Seconds(15);
// Each is a TCP connection of its own.
constexpr int kChannelsPerNode = 2;

using Stub = v1::Peer::Stub;

}  // namespace

class PeerClient::Channels {
 public:
  Channels(Resolver address_of, std::string token)
      : address_of_(std::move(address_of)), token_(std::move(token)) {}

  template <typename Request, typename Reply>
  absl::StatusOr<Reply> Call(const std::string& node,
                             grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                          Reply*),
                             const Request& request) {
    Reply reply;
    PTC_RETURN_IF_ERROR(WithContext(Invoke(node,
                                           [&](Stub& stub, grpc::ClientContext& context) {
                                             return (stub.*method)(&context, request, &reply);
                                           }),
                                    "node '" + node + "'"));
    return reply;
  }

  void Shutdown() {
    absl::MutexLock lock(&mutex_);
    shut_down_ = true;
    for (grpc::ClientContext* call : calls_) call->TryCancel();
  }

 private:
  using Stubs = std::array<std::unique_ptr<Stub>, kChannelsPerNode>;

  absl::StatusOr<std::shared_ptr<Stubs>> Connect(const std::string& node) {
    {
      absl::MutexLock lock(&mutex_);
      if (const auto it = nodes_.find(node); it != nodes_.end()) return it->second;
    }
    PTC_ASSIGN_OR_RETURN(const std::string address, address_of_(node));
    grpc::ChannelArguments arguments;
    arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
    arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
    auto stubs = std::make_shared<Stubs>();
    for (std::unique_ptr<Stub>& stub : *stubs) {
      stub = v1::Peer::NewStub(
          grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments));
    }
    absl::MutexLock lock(&mutex_);
    return nodes_.try_emplace(node, std::move(stubs)).first->second;
  }

  absl::Status Invoke(const std::string& node,
                      absl::FunctionRef<grpc::Status(Stub&, grpc::ClientContext&)> call) {
    PTC_ASSIGN_OR_RETURN(const std::shared_ptr<Stubs> stubs, Connect(node));
    grpc::ClientContext context;
    context.set_deadline(absl::ToChronoTime(absl::Now() + kCallTime));
    context.AddMetadata(kTokenHeader, "Bearer " + token_);
    context.AddMetadata(kNodeHeader, node);
    {
      absl::MutexLock lock(&mutex_);
      if (shut_down_) return absl::CancelledError("this ptcd is shutting down");
      calls_.insert(&context);
    }
    const grpc::Status status = call(*(*stubs)[turn_++ % kChannelsPerNode], context);

    absl::MutexLock lock(&mutex_);
    calls_.erase(&context);
    const auto code = static_cast<absl::StatusCode>(status.error_code());
    if (code == absl::StatusCode::kUnavailable || code == absl::StatusCode::kDeadlineExceeded ||
        code == absl::StatusCode::kCancelled) {
      if (shut_down_) return absl::CancelledError("this ptcd is shutting down");
      // It may come back at another address.
      nodes_.erase(node);
      return absl::UnavailableError(status.error_message());
    }
    return {code, status.error_message()};
  }

  const Resolver address_of_;
  const std::string token_;
  std::atomic<unsigned> turn_ = 0;
  absl::Mutex mutex_;
  absl::flat_hash_map<std::string, std::shared_ptr<Stubs>> nodes_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<grpc::ClientContext*> calls_ ABSL_GUARDED_BY(mutex_);
  bool shut_down_ ABSL_GUARDED_BY(mutex_) = false;
};

PeerClient::PeerClient(Resolver address_of, std::string token)
    : channels_(std::make_unique<Channels>(std::move(address_of), std::move(token))) {}

PeerClient::~PeerClient() = default;

void PeerClient::Shutdown() { channels_->Shutdown(); }

absl::StatusOr<v1::ReportReply> PeerClient::Call(const std::string& node,
                                                 const v1::ReportRequest& request) {
  return channels_->Call(node, &Stub::Report, request);
}

absl::StatusOr<v1::DigestReply> PeerClient::Call(const std::string& node,
                                                 const v1::DigestRequest& request) {
  return channels_->Call(node, &Stub::Digest, request);
}

absl::StatusOr<v1::InventoryReply> PeerClient::Call(const std::string& node,
                                                    const v1::InventoryRequest& request) {
  return channels_->Call(node, &Stub::Inventory, request);
}

absl::StatusOr<v1::ReadReply> PeerClient::Call(const std::string& node,
                                               const v1::ReadRequest& request) {
  return channels_->Call(node, &Stub::Read, request);
}

absl::StatusOr<v1::PrepareReply> PeerClient::Call(const std::string& node,
                                                  const v1::PrepareRequest& request) {
  return channels_->Call(node, &Stub::Prepare, request);
}

absl::StatusOr<v1::WorkersReply> PeerClient::Call(const std::string& node,
                                                  const v1::WorkersRequest& request) {
  return channels_->Call(node, &Stub::Workers, request);
}

absl::StatusOr<v1::PrefetchReply> PeerClient::Call(const std::string& node,
                                                   const v1::PrefetchRequest& request) {
  return channels_->Call(node, &Stub::Prefetch, request);
}

}  // namespace ptc
