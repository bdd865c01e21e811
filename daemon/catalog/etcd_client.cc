#include "daemon/catalog/etcd_client.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "daemon/catalog/etcd_endpoint.h"
#include "etcd/etcd.grpc.pb.h"
#include "proto/tls.h"
#include "ptc/status.h"

namespace ptc {
namespace {

namespace etcd = etcdserverpb;

// Long enough for an election.
constexpr absl::Duration kCallTimeout = absl::Seconds(5);
// How long one member may keep a call from the others.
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

// Whether the member refused the request before proposing it, so that another may be asked. A
// learner answers UNAVAILABLE in older releases of etcd, and FAILED_PRECONDITION in newer ones.
bool IsRefusal(const grpc::Status& status) {
  return status.error_message() == "etcdserver: no leader" ||
         status.error_message() == "etcdserver: rpc not supported for learner";
}

using Link = EtcdEndpoint::Link;

bool Connect(grpc::Channel& channel, Deadline deadline) {
  while (true) {
    const grpc_connectivity_state state = channel.GetState(/*try_to_connect=*/true);
    if (state == GRPC_CHANNEL_READY) return true;
    // A channel stays in failure while it reconnects, and gets on only while it is waited for.
    if (state == GRPC_CHANNEL_TRANSIENT_FAILURE) {
      deadline = std::min(deadline, DeadlineIn(kRetryPause));
    }
    if (!channel.WaitForStateChange(state, ToGrpc(deadline))) return false;
  }
}

}  // namespace

// Calls stay with one endpoint until it fails, and then go to the next.
class EtcdClient::Members {
 public:
  enum class Repeat { kSafe, kUnsafe };

  Members(const std::vector<std::string>& endpoints, const std::string& tls_dir)
      : no_connection_(tls_dir.empty()
                           ? "cannot connect"
                           : "cannot connect, or one side does not trust the other's certificate") {
    const auto credentials = ChannelCredentialsFrom(tls_dir);
    for (const std::string& endpoint : endpoints) endpoints_.emplace_back(endpoint, credentials);
  }

  const EtcdEndpoint& current() const { return endpoints_[current_]; }

  absl::Status Call(Repeat repeat,
                    absl::FunctionRef<grpc::Status(const Link&, grpc::ClientContext*)> send) {
    const Deadline deadline = DeadlineIn(kCallTimeout);
    // A lone endpoint that has timed out once may be one slow member, so it gets the rest.
    for (bool patient = false;;) {
      size_t index = current_;
      EtcdEndpoint& endpoint = endpoints_[index];
      const std::shared_ptr<const Link> link = endpoint.link();
      const Deadline turn_end = patient ? deadline : std::min(deadline, DeadlineIn(kMemberTimeout));
      grpc::Status status(grpc::UNAVAILABLE, no_connection_);
      std::string peer;
      bool may_repeat = true;
      if (Connect(*link->channel, turn_end)) {
        grpc::ClientContext context;
        RequireLeader(context);
        // A call that cannot be repeated has nothing to gain from giving up early.
        context.set_deadline(ToGrpc(repeat == Repeat::kSafe ? turn_end : deadline));
        status = send(*link, &context);
        peer = context.peer();
        if (status.ok()) {
          endpoint.NoteSuccess(*link, peer);
          return absl::OkStatus();
        }
        may_repeat = repeat == Repeat::kSafe || IsRefusal(status);
      }
      const std::string message =
          absl::StrCat("etcd at ", endpoint.name(), ": ", status.error_message());
      if (!IsTransient(status) && !IsRefusal(status)) {
        return {static_cast<absl::StatusCode>(status.error_code()), message};
      }
      endpoint.NoteFailure(*link, peer);
      current_.compare_exchange_strong(index, (index + 1) % endpoints_.size());
      if (!may_repeat || TimeLeft(deadline) <= 2 * kRetryPause) {
        return absl::UnavailableError(message);
      }
      patient |= endpoints_.size() == 1 && status.error_code() == grpc::DEADLINE_EXCEEDED;
      absl::SleepFor(kRetryPause);
    }
  }

 private:
  const std::string no_connection_;
  std::deque<EtcdEndpoint> endpoints_;
  std::atomic<size_t> current_ = 0;
};

// Uses the asynchronous API, since only there can a read time out without ending the stream.
// Exactly one operation is pending until the stream fails.
class EtcdClient::MemberStream final : public Stream {
 public:
  MemberStream(const Members& members, etcd::WatchRequest request)
      : members_(members),
        endpoint_(members.current()),
        link_(endpoint_.link()),
        request_(std::move(request)) {
    RequireLeader(context_);
    call_ = link_->watch->AsyncWatch(&context_, &queue_, this);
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
    while (phase_ != Phase::kFailed && link_ == members_.current().link()) {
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
    return absl::UnavailableError(absl::StrCat("etcd at ", endpoint_.name(), ": a watch broke"));
  }

 private:
  enum class Phase { kStarting, kWriting, kReading, kFailed };

  const Members& members_;
  const EtcdEndpoint& endpoint_;
  const std::shared_ptr<const Link> link_;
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
  PTC_RETURN_IF_ERROR(members_->Call(Members::Repeat::kSafe, [&](const Link& to, auto* context) {
    return to.kv->Range(context, request, &response);
  }));
  return response;
}

absl::StatusOr<etcd::TxnResponse> EtcdClient::Txn(const etcd::TxnRequest& request) {
  etcd::TxnResponse response;
  // A repeat could fail its conditions on the first attempt's writes, and report that none were
  // made.
  PTC_RETURN_IF_ERROR(members_->Call(Members::Repeat::kUnsafe, [&](const Link& to, auto* context) {
    return to.kv->Txn(context, request, &response);
  }));
  return response;
}

absl::Status EtcdClient::Compact(int64_t revision) {
  etcd::CompactionRequest request;
  request.set_revision(revision);
  etcd::Acknowledgement response;
  return members_->Call(Members::Repeat::kUnsafe, [&](const Link& to, auto* context) {
    return to.kv->Compact(context, request, &response);
  });
}

absl::StatusOr<int64_t> EtcdClient::UsedBytes() {
  etcd::StatusResponse response;
  PTC_RETURN_IF_ERROR(members_->Call(Members::Repeat::kSafe, [&](const Link& to, auto* context) {
    return to.maintenance->Status(context, {}, &response);
  }));
  return response.db_size_in_use();
}

absl::StatusOr<int64_t> EtcdClient::GrantLease(int64_t ttl_seconds) {
  etcd::LeaseGrantRequest request;
  request.set_ttl_seconds(ttl_seconds);
  etcd::LeaseResponse response;
  // A lease whose grant was not heard has no keys, and runs out.
  PTC_RETURN_IF_ERROR(members_->Call(Members::Repeat::kSafe, [&](const Link& to, auto* context) {
    return to.lease->LeaseGrant(context, request, &response);
  }));
  return response.id();
}

absl::Status EtcdClient::RenewLease(int64_t lease) {
  etcd::LeaseRequest request;
  request.set_id(lease);
  etcd::LeaseResponse response;
  PTC_RETURN_IF_ERROR(members_->Call(Members::Repeat::kSafe, [&](const Link& to, auto* context) {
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
  return members_->Call(Members::Repeat::kSafe, [&](const Link& to, auto* context) {
    return to.lease->LeaseRevoke(context, request, &response);
  });
}

std::unique_ptr<EtcdClient::Stream> EtcdClient::Watch(const etcd::WatchRequest& request) {
  return std::make_unique<MemberStream>(*members_, request);
}

}  // namespace ptc
