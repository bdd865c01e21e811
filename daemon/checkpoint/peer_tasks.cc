#include "daemon/checkpoint/peer_tasks.h"

#include "daemon/base/checksum.h"
#include "daemon/base/mutex.h"
#include "daemon/base/thread.h"
#include "daemon/wire/peer_client.h"
#include "grpcpp/channel.h"
#include "ptc/status.h"
#include "ptc/v1/checkpoint_peer.grpc.pb.h"

namespace ptc::checkpoint {
namespace {

using Stub = v1::CheckpointPeer::Stub;

constexpr absl::Duration kTaskTime = absl::Hours(24);
constexpr absl::Duration kMaxSilence = absl::Seconds(20);
// Syncing a large file to a slow disk shows no progress.
constexpr absl::Duration kMaxStandstill = absl::Minutes(10);
constexpr absl::Duration kReadTime = absl::Minutes(1);

// Cancels a stream that is no longer worth waiting for.
class Watchdog {
 public:
  Watchdog(grpc::ClientContext& context, const CallContext& call_context, absl::Status& verdict)
      : thread_([&, this] {
          while (verdict.ok() && !ended_.Wait(absl::Milliseconds(50))) {
            verdict = Judge(call_context);
            if (!verdict.ok()) context.TryCancel();
          }
        }) {}
  ~Watchdog() { ended_.Notify(); }

  void Heard(bool advanced) {
    heard_ = absl::GetCurrentTimeNanos();
    if (advanced) advanced_ = heard_.load();
  }

 private:
  absl::Status Judge(const CallContext& call_context) const {
    if (Now() > absl::FromUnixNanos(heard_) + kMaxSilence) {
      return absl::UnavailableError("it has not answered for " + absl::FormatDuration(kMaxSilence));
    }
    if (Now() > absl::FromUnixNanos(advanced_) + kMaxStandstill) {
      return absl::UnavailableError("its disk has made no progress for " +
                                    absl::FormatDuration(kMaxStandstill));
    }
    return call_context.Check("its files");
  }

  std::atomic<int64_t> heard_ = absl::GetCurrentTimeNanos();
  std::atomic<int64_t> advanced_ = heard_.load();
  Notification ended_;
  Thread thread_;
};

template <typename Request, typename Method>
absl::StatusOr<v1::TaskProgress> RunTask(const Node& node, const std::string& peer, Method method,
                                         const Request& request, const CallContext& call_context,
                                         Progress& progress) {
  v1::TaskProgress last;
  absl::Status verdict;
  const auto call = [&](const std::shared_ptr<grpc::Channel>& channel,
                        grpc::ClientContext& context) {
    Watchdog watchdog(context, call_context, verdict);
    Stub stub(channel);
    const auto stream = (stub.*method)(&context, request);
    for (v1::TaskProgress message; stream->Read(&message); last.Swap(&message)) {
      watchdog.Heard(message.done_bytes() > last.done_bytes());
      progress.done_bytes += message.done_bytes() - last.done_bytes();
    }
    return stream->Finish();
  };
  const absl::Status status = node.peers.Invoke(peer, kTaskTime, call);
  if (status.ok()) return last;
  return verdict.ok() ? status : WithContext(verdict, "node '" + peer + "'");
}

template <typename Request, typename Method>
absl::StatusOr<TaskResults> RunAll(const Node& node, Method method,
                                   const std::map<std::string, Request>& tasks,
                                   const CallContext& call_context, Progress& progress) {
  std::atomic<bool> failed = false;
  absl::Status first_failure;
  const CallContext until_failure{call_context.deadline,
                                  [&] { return failed || call_context.abandoned(); }};
  TaskResults results;
  {
    // A thread for each, since every node should be at work at once.
    std::vector<Thread> threads;
    threads.reserve(tasks.size());
    for (const auto& task : tasks) {
      threads.emplace_back([&, result = &results[task.first]] {
        auto last = RunTask(node, task.first, method, task.second, until_failure, progress);
        if (last.ok()) {
          *result = *std::move(last);
        } else if (!failed.exchange(true)) {
          first_failure = last.status();
        }
      });
    }
  }
  PTC_RETURN_IF_ERROR(first_failure);
  return results;
}

}  // namespace

absl::StatusOr<TaskResults> RunTasks(const Node& node,
                                     const std::map<std::string, v1::FillRequest>& tasks,
                                     const CallContext& call_context, Progress& progress) {
  return RunAll(node, &Stub::Fill, tasks, call_context, progress);
}

absl::StatusOr<TaskResults> RunTasks(const Node& node,
                                     const std::map<std::string, v1::WritePartRequest>& tasks,
                                     const CallContext& call_context, Progress& progress) {
  return RunAll(node, &Stub::WritePart, tasks, call_context, progress);
}

absl::Status ReadRemoteFile(const Node& node, const std::string& origin,
                            const v1::ReadFileRequest& request, absl::Span<char> out) {
  v1::ReadFileReply reply;
  PTC_RETURN_IF_ERROR(node.peers.Invoke(
      origin, kReadTime,
      [&](const std::shared_ptr<grpc::Channel>& channel, grpc::ClientContext& context) {
        return Stub(channel).ReadFile(&context, request, &reply);
      }));
  const std::string& data = reply.data();
  if (data.size() != out.size() || Checksum(data.data(), data.size()) != reply.checksum()) {
    // Not DataLoss, which would blame the file.
    return absl::UnavailableError("node '" + origin + "': a reply was damaged on its way");
  }
  data.copy(out.data(), out.size());
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<LocalJob>> FindJobOfTask(JobTable& jobs,
                                                        const v1::SnapshotRef& snapshot) {
  const auto pinned = [&](const v1::JobRecord& job) {
    return std::ranges::any_of(job.pins(), [&](const v1::PinRecord& pin) {
      return pin.snapshot().generation() == snapshot.generation() &&
             pin.snapshot().step() == snapshot.step();
    });
  };
  PTC_ASSIGN_OR_RETURN(std::shared_ptr<LocalJob> job, jobs.Find(snapshot.job(), pinned));
  if (!pinned(*job->view().record())) {
    return absl::AbortedError("the node that asked for this was taken for dead");
  }
  return job;
}

}  // namespace ptc::checkpoint
