#include "daemon/catalog/etcd_client.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "etcd/etcd.grpc.pb.h"
#include "grpcpp/create_channel.h"
#include "proto/tls.h"
#include "ptc/status.h"

namespace ptc {
namespace {

namespace etcd = etcdserverpb;

// Long enough for an election.
constexpr absl::Duration kCallTimeout = absl::Seconds(5);
// How long one of several members may keep a call from the others.
constexpr absl::Duration kMemberTimeout = absl::Milliseconds(1500);
constexpr absl::Duration kRetryPause = absl::Milliseconds(20);
// How often a waiting watch checks that calls still go to its member.
constexpr absl::Duration kStreamRecheck = absl::Milliseconds(250);

gpr_timespec ToGrpc(Deadline deadline) {
  return gpr_time_add(
      gpr_now(GPR_CLOCK_MONOTONIC),
      gpr_time_from_nanos(absl::ToInt64Nanoseconds(TimeLeft(deadline)), GPR_TIMESPAN));
}

// A member that is cut off from the others then refuses calls and ends watches, instead of hanging.
void RequireLeader(grpc::ClientContext& context) { context.AddMetadata("hasleader", "true"); }

// Whether the fault may lie with the member, and not with the request.
bool IsTransient(const grpc::Status& status) {
  switch (status.error_code()) {
    case grpc::CANCELLED:
    case grpc::DEADLINE_EXCEEDED:
    case grpc::INTERNAL:
    case grpc::UNAVAILABLE:
    case grpc::UNKNOWN:
      return true;
    default:
      return false;
  }
}

using Credentials = std::shared_ptr<grpc::ChannelCredentials>;

std::shared_ptr<grpc::Channel> NewChannel(const std::string& endpoint,
                                          const Credentials& credentials) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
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
  return grpc::CreateCustomChannel("dns:///" + endpoint, credentials, arguments);
}

struct Member {
  Member(const std::string& endpoint, const Credentials& credentials)
      : endpoint(endpoint), channel(NewChannel(endpoint, credentials)) {}

  bool Connect(Deadline deadline) const {
    while (true) {
      const grpc_connectivity_state state = channel->GetState(/*try_to_connect=*/true);
      if (state == GRPC_CHANNEL_READY) return true;
      // A channel stays in failure while it reconnects, and gets on only while it is waited for.
      if (state == GRPC_CHANNEL_TRANSIENT_FAILURE) {
        deadline = std::min(deadline, DeadlineIn(kRetryPause));
      }
      if (!channel->WaitForStateChange(state, ToGrpc(deadline))) return false;
    }
  }

  std::string endpoint;
  std::shared_ptr<grpc::Channel> channel;
  std::unique_ptr<etcd::KV::Stub> kv = etcd::KV::NewStub(channel);
  std::unique_ptr<etcd::Lease::Stub> lease = etcd::Lease::NewStub(channel);
  std::unique_ptr<etcd::Watch::Stub> watch = etcd::Watch::NewStub(channel);
};

}  // namespace

// Calls stay with one member until it fails, and then go to the next.
class EtcdClient::Members {
 public:
  enum class Repeat { kSafe, kUnsafe };

  Members(const std::vector<std::string>& endpoints, const std::string& tls_dir)
      : no_connection_(tls_dir.empty()
                           ? "cannot connect"
                           : "cannot connect, or one side does not trust the other's certificate") {
    const Credentials credentials = ChannelCredentialsFrom(tls_dir);
    for (const std::string& endpoint : endpoints) members_.emplace_back(endpoint, credentials);
  }

  const Member& current() const { return members_[current_]; }

  absl::Status Call(Repeat repeat,
                    absl::FunctionRef<grpc::Status(const Member&, grpc::ClientContext*)> send) {
    const Deadline deadline = DeadlineIn(kCallTimeout);
    while (true) {
      size_t index = current_;
      const Member& member = members_[index];
      const Deadline turn_end =
          members_.size() == 1 ? deadline : std::min(deadline, DeadlineIn(kMemberTimeout));
      grpc::Status status(grpc::UNAVAILABLE, no_connection_);
      bool may_repeat = true;
      if (member.Connect(turn_end)) {
        grpc::ClientContext context;
        RequireLeader(context);
        // A call that cannot be repeated has nothing to gain from giving up early.
        context.set_deadline(ToGrpc(repeat == Repeat::kSafe ? turn_end : deadline));
        status = send(member, &context);
        if (status.ok()) return absl::OkStatus();
        // This refusal comes before the request is proposed.
        may_repeat = repeat == Repeat::kSafe || status.error_message() == "etcdserver: no leader";
      }
      const std::string message =
          absl::StrCat("etcd at ", member.endpoint, ": ", status.error_message());
      if (!IsTransient(status)) {
        return {static_cast<absl::StatusCode>(status.error_code()), message};
      }
      current_.compare_exchange_strong(index, (index + 1) % members_.size());
      if (!may_repeat || TimeLeft(deadline) <= 2 * kRetryPause) {
        return absl::UnavailableError(message);
      }
      absl::SleepFor(kRetryPause);
    }
  }

 private:
  const std::string no_connection_;
  std::vector<Member> members_;
  std::atomic<size_t> current_ = 0;
};

// Uses the asynchronous API, since only there can a read time out without ending the stream.
// Exactly one operation is pending until the stream fails.
class EtcdClient::MemberStream final : public Stream {
 public:
  MemberStream(const Members& members, etcd::WatchRequest request)
      : members_(members), member_(members.current()), request_(std::move(request)) {
    RequireLeader(context_);
    call_ = member_.watch->AsyncWatch(&context_, &queue_, this);
  }

  ~MemberStream() override {
    context_.TryCancel();
    void* tag = nullptr;
    bool ok = false;
    if (phase_ != Phase::kFailed) queue_.Next(&tag, &ok);
    grpc::Status ignored;
    call_->Finish(&ignored, this);
    queue_.Shutdown();
    while (queue_.Next(&tag, &ok)) {
    }
  }

  absl::StatusOr<std::optional<etcd::WatchResponse>> Next(Deadline deadline) override {
    while (phase_ != Phase::kFailed && &member_ == &members_.current()) {
      void* tag = nullptr;
      bool ok = false;
      const Deadline recheck = std::min(deadline, DeadlineIn(kStreamRecheck));
      if (queue_.AsyncNext(&tag, &ok, ToGrpc(recheck)) == grpc::CompletionQueue::TIMEOUT) {
        if (recheck == deadline) return std::nullopt;
      } else if (!ok) {
        phase_ = Phase::kFailed;
      } else if (phase_ == Phase::kStarting) {
        phase_ = Phase::kWriting;
        call_->Write(request_, this);
      } else if (phase_ == Phase::kWriting) {
        phase_ = Phase::kReading;
        call_->Read(&response_, this);
      } else {
        etcd::WatchResponse response = std::exchange(response_, {});
        call_->Read(&response_, this);
        return response;
      }
    }
    return absl::UnavailableError(absl::StrCat("etcd at ", member_.endpoint, ": a watch broke"));
  }

 private:
  enum class Phase { kStarting, kWriting, kReading, kFailed };

  const Members& members_;
  const Member& member_;
  const etcd::WatchRequest request_;
  etcd::WatchResponse response_;
  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<etcd::WatchRequest, etcd::WatchResponse>> call_;
  Phase phase_ = Phase::kStarting;
};

EtcdClient::EtcdClient(const std::vector<std::string>& endpoints, const std::string& tls_dir)
    : members_(std::make_unique<Members>(endpoints, tls_dir)) {}

EtcdClient::~EtcdClient() = default;

absl::StatusOr<etcd::RangeResponse> EtcdClient::Range(const etcd::RangeRequest& request) {
  etcd::RangeResponse response;
  PTC_RETURN_IF_ERROR(members_->Call(Members::Repeat::kSafe, [&](const Member& to, auto* context) {
    return to.kv->Range(context, request, &response);
  }));
  return response;
}

absl::StatusOr<etcd::TxnResponse> EtcdClient::Txn(const etcd::TxnRequest& request) {
  etcd::TxnResponse response;
  // A repeat could fail its conditions on the first attempt's writes, and report that none were
  // made.
  PTC_RETURN_IF_ERROR(members_->Call(
      Members::Repeat::kUnsafe,
      [&](const Member& to, auto* context) { return to.kv->Txn(context, request, &response); }));
  return response;
}

absl::Status EtcdClient::Compact(int64_t revision) {
  etcd::CompactionRequest request;
  request.set_revision(revision);
  etcd::Acknowledgement response;
  return members_->Call(Members::Repeat::kUnsafe, [&](const Member& to, auto* context) {
    return to.kv->Compact(context, request, &response);
  });
}

absl::StatusOr<int64_t> EtcdClient::GrantLease(int64_t ttl_seconds) {
  etcd::LeaseGrantRequest request;
  request.set_ttl_seconds(ttl_seconds);
  etcd::LeaseResponse response;
  // A lease whose grant was not heard has no keys, and runs out.
  PTC_RETURN_IF_ERROR(members_->Call(Members::Repeat::kSafe, [&](const Member& to, auto* context) {
    return to.lease->LeaseGrant(context, request, &response);
  }));
  return response.id();
}

absl::Status EtcdClient::RenewLease(int64_t lease) {
  etcd::LeaseRequest request;
  request.set_id(lease);
  etcd::LeaseResponse response;
  PTC_RETURN_IF_ERROR(members_->Call(Members::Repeat::kSafe, [&](const Member& to, auto* context) {
    const auto stream = to.lease->LeaseKeepAlive(context);
    stream->WriteLast(request, {});
    if (stream->Read(&response)) return grpc::Status::OK;
    const grpc::Status status = stream->Finish();
    return status.ok() ? grpc::Status(grpc::UNAVAILABLE, "a renewal had no answer") : status;
  }));
  return response.ttl_seconds() > 0 ? absl::OkStatus() : LeaseEndedError();
}

absl::Status EtcdClient::RevokeLease(int64_t lease) {
  etcd::LeaseRequest request;
  request.set_id(lease);
  etcd::Acknowledgement response;
  return members_->Call(Members::Repeat::kSafe, [&](const Member& to, auto* context) {
    return to.lease->LeaseRevoke(context, request, &response);
  });
}

std::unique_ptr<EtcdClient::Stream> EtcdClient::Watch(const etcd::WatchRequest& request) {
  return std::make_unique<MemberStream>(*members_, request);
}

}  // namespace ptc
