#include "daemon/wire/peer_client.h"

#include <array>
#include <atomic>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "daemon/base/mutex.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/generic/generic_stub.h"
#include "grpcpp/support/proto_buffer_reader.h"
#include "proto/tls.h"
#include "ptc/status.h"
#include "ptc/v1/peer.grpc.pb.h"

namespace ptc {
namespace {

constexpr absl::Duration kCallTime = absl::Seconds(15);
// Each is a TCP connection of its own.
constexpr int kChannelsPerNode = 2;
// A watched call checks on its node this often, and gives it this long to answer.
constexpr absl::Duration kCheckInterval = absl::Seconds(1);
constexpr absl::Duration kCheckTime = absl::Seconds(3);

using Stub = v1::Peer::Stub;
using Channel = std::shared_ptr<grpc::Channel>;

// A call that the calling thread drives, so that it can stop waiting.
class PendingCall {
 public:
  PendingCall(const Channel& channel, grpc::ClientContext& context, const std::string& method,
              const std::string& request) {
    const grpc::Slice slice(request);
    call_ = grpc::GenericStub(channel).PrepareUnaryCall(&context, method,
                                                        grpc::ByteBuffer(&slice, 1), &queue_);
    call_->StartCall();
    call_->Finish(&reply, &status, this);
  }

  // Whether it has ended. It must have before this is destroyed.
  bool Await(absl::Duration time) {
    void* tag = nullptr;
    bool ok = false;
    return queue_.AsyncNext(&tag, &ok, absl::ToChronoTime(Now() + time)) ==
           grpc::CompletionQueue::GOT_EVENT;
  }

  grpc::ByteBuffer reply;
  grpc::Status status;

 private:
  grpc::CompletionQueue queue_;
  std::unique_ptr<grpc::GenericClientAsyncResponseReader> call_;
};

}  // namespace

class PeerClient::Channels {
 public:
  Channels(Resolver address_of, std::string token, const std::string& tls_dir)
      : address_of_(std::move(address_of)),
        token_(std::move(token)),
        credentials_(ChannelCredentialsFrom(tls_dir)) {}

  template <typename Request, typename Reply>
  absl::StatusOr<Reply> Call(const std::string& node,
                             grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                          Reply*),
                             const Request& request) {
    Reply reply;
    const auto call = [&](Peer& peer, grpc::ClientContext& context) {
      return (*peer.stubs[turn_++ % kChannelsPerNode].*method)(&context, request, &reply);
    };
    PTC_RETURN_IF_ERROR(WithContext(Invoke(node, kCallTime, call), "node '" + node + "'"));
    return reply;
  }

  absl::Status CallWatched(const std::string& node, const std::string& method,
                           const std::string& request, Parser parse, absl::Duration time,
                           const std::function<bool()>& abandoned) {
    bool frozen = false;
    grpc::ByteBuffer reply;
    absl::Status status = Invoke(node, time, [&](Peer& peer, grpc::ClientContext& context) {
      PendingCall call(peer.channels[turn_++ % kChannelsPerNode], context, method, request);
      while (!call.Await(kCheckInterval)) {
        const bool wanted = !abandoned || !abandoned();
        frozen = frozen || (wanted && IsFrozen(node));
        if (frozen || !wanted) context.TryCancel();
      }
      reply.Swap(&call.reply);
      return call.status;
    });
    if (frozen && absl::IsUnavailable(status)) {
      return absl::DeadlineExceededError("it has not answered for " +
                                         absl::FormatDuration(kCheckInterval + kCheckTime));
    }
    if (!status.ok()) return status;
    grpc::ProtoBufferReader reader(&reply);
    google::protobuf::io::CodedInputStream input(&reader);
    return parse(input) ? absl::OkStatus() : absl::DataLossError("a reply was damaged on its way");
  }

  absl::Status InvokeAny(const std::string& node, absl::Duration time, Caller call) {
    return Invoke(node, time, [&](Peer& peer, grpc::ClientContext& context) {
      return call(peer.channels[turn_++ % kChannelsPerNode], context);
    });
  }

  void Shutdown() {
    MutexLock lock(&mutex_);
    shut_down_ = true;
    for (grpc::ClientContext* call : calls_) call->TryCancel();
  }

 private:
  struct Peer {
    // The last is for checks, which must not queue behind chunks. It connects when first used.
    std::array<Channel, kChannelsPerNode + 1> channels;
    std::array<std::unique_ptr<Stub>, kChannelsPerNode> stubs;
  };

  bool IsFrozen(const std::string& node) {
    bool frozen = false;
    Invoke(node, kCheckTime, [&](Peer& peer, grpc::ClientContext& context) {
      PendingCall call(peer.channels.back(), context, "/grpc.health.v1.Health/Check", "");
      call.Await(absl::InfiniteDuration());
      frozen = call.status.error_code() == grpc::StatusCode::DEADLINE_EXCEEDED;
      return call.status;
    }).IgnoreError();
    return frozen;
  }

  absl::StatusOr<std::shared_ptr<Peer>> Connect(const std::string& node) {
    {
      MutexLock lock(&mutex_);
      if (const auto it = nodes_.find(node); it != nodes_.end()) return it->second;
    }
    PTC_ASSIGN_OR_RETURN(const std::string address, address_of_(node));
    grpc::ChannelArguments arguments;
    arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
    arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
    auto peer = std::make_shared<Peer>();
    for (Channel& channel : peer->channels) {
      channel = grpc::CreateCustomChannel(address, credentials_, arguments);
    }
    for (int i = 0; i < kChannelsPerNode; ++i)
      peer->stubs[i] = v1::Peer::NewStub(peer->channels[i]);
    MutexLock lock(&mutex_);
    return nodes_.try_emplace(node, std::move(peer)).first->second;
  }

  absl::Status Invoke(const std::string& node, absl::Duration time,
                      absl::FunctionRef<grpc::Status(Peer&, grpc::ClientContext&)> call) {
    PTC_ASSIGN_OR_RETURN(const std::shared_ptr<Peer> peer, Connect(node));
    grpc::ClientContext context;
    context.set_deadline(absl::ToChronoTime(Now() + time));
    if (!token_.empty()) context.AddMetadata(kTokenHeader, "Bearer " + token_);
    context.AddMetadata(kNodeHeader, node);
    {
      MutexLock lock(&mutex_);
      if (shut_down_) return absl::CancelledError("this ptcd is shutting down");
      calls_.insert(&context);
    }
    const grpc::Status status = call(*peer, context);

    MutexLock lock(&mutex_);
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
  const std::shared_ptr<grpc::ChannelCredentials> credentials_;
  std::atomic<unsigned> turn_ = 0;
  Mutex mutex_;
  absl::flat_hash_map<std::string, std::shared_ptr<Peer>> nodes_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<grpc::ClientContext*> calls_ ABSL_GUARDED_BY(mutex_);
  bool shut_down_ ABSL_GUARDED_BY(mutex_) = false;
};

PeerClient::PeerClient(Resolver address_of, std::string token, const std::string& tls_dir)
    : channels_(std::make_unique<Channels>(std::move(address_of), std::move(token), tls_dir)) {}

PeerClient::~PeerClient() = default;

void PeerClient::Shutdown() { channels_->Shutdown(); }

absl::Status PeerClient::Invoke(const std::string& node, absl::Duration time, Caller call) {
  return WithContext(channels_->InvokeAny(node, time, call), "node '" + node + "'");
}

absl::Status PeerClient::CallWatched(const std::string& node, const std::string& method,
                                     const google::protobuf::MessageLite& request, Parser parse) {
  return CallWatched(node, method, request, parse, kCallTime, nullptr);
}

absl::Status PeerClient::CallWatched(const std::string& node, const std::string& method,
                                     const google::protobuf::MessageLite& request, Parser parse,
                                     absl::Duration time, const std::function<bool()>& abandoned) {
  return WithContext(
      channels_->CallWatched(node, method, request.SerializeAsString(), parse, time, abandoned),
      "node '" + node + "'");
}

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
