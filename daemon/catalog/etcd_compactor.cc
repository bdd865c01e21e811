#include "daemon/catalog/etcd_compactor.h"

#include <chrono>
#include <utility>

#include "ptc/status.h"

namespace ptc {
namespace {

constexpr absl::Duration kCheckPeriod = absl::Minutes(1);
// So that the writers of many busy jobs together stay far below the quota between two checks.
constexpr int kChecksPerLimit = 16;

// A request for the first key in [begin, end).
etcdserverpb::RangeRequest FirstKey(const std::string& begin, const std::string& end) {
  etcdserverpb::RangeRequest request;
  request.set_key(begin);
  request.set_range_end(end);
  request.set_limit(1);
  request.set_keys_only(true);
  return request;
}

}  // namespace

EtcdCompactor::EtcdCompactor(EtcdClient& client, std::string root, int64_t limit_bytes)
    : client_(client),
      root_(std::move(root)),
      limit_bytes_(limit_bytes),
      next_check_(DeadlineIn(kCheckPeriod)) {}

void EtcdCompactor::NoteWrite(int64_t size_bytes) {
  const absl::MutexLock lock(&mutex_);
  written_bytes_ += size_bytes;
  const bool due = written_bytes_ >= limit_bytes_ / kChecksPerLimit ||
                   TimeLeft(next_check_) < absl::ZeroDuration();
  if (!due) return;
  if (check_.valid() && check_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) {
    return;
  }
  written_bytes_ = 0;
  next_check_ = DeadlineIn(kCheckPeriod);
  // A failure is expected where etcd's roles hide the other keys, or another node came first.
  check_ = std::async(std::launch::async, [this] { CompactIfDue().IgnoreError(); });
}

absl::StatusOr<bool> EtcdCompactor::CompactIfDue() {
  PTC_ASSIGN_OR_RETURN(const int64_t used_bytes, client_.UsedBytes());
  if (used_bytes <= limit_bytes_) return false;
  // To etcd, a zero byte means the first key as a range's begin, and the last as its end.
  const std::string unbounded(1, '\0');
  PTC_ASSIGN_OR_RETURN(const auto below, client_.Range(FirstKey(unbounded, root_)));
  PTC_ASSIGN_OR_RETURN(const auto above, client_.Range(FirstKey(PrefixEnd(root_), unbounded)));
  if (!below.kvs().empty() || !above.kvs().empty()) return false;
  PTC_RETURN_IF_ERROR(client_.Compact(below.header().revision()));
  return true;
}

}  // namespace ptc
