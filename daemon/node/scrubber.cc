#include "daemon/node/scrubber.h"

#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "daemon/record/queries.h"

namespace ptc {
namespace {

// Between two checks of a part, and before its first. So a job that saves often costs nothing.
constexpr auto kRest = absl::Seconds(10);
// Damage is acted on after this much, rather than at the end of a large part.
constexpr int64_t kBatchBytes = 32 << 20;

// Names a part without keeping its block.
using PartKey = std::pair<const Block*, SnapshotId>;

std::vector<StoredPart> IdleParts(LocalJob& job) {
  const JobView::Record record = job.view().record();
  std::vector<StoredPart> idle;
  if (record->has_rescale()) return idle;
  for (const v1::SnapshotRecord& kept : record->snapshots()) {
    for (StoredPart& part : job.store().Parts(IdOf(kept))) idle.push_back(std::move(part));
  }
  return idle;
}

// Null if the part has been dropped, or its job is being rescaled.
std::optional<StoredPart> FindIdlePart(LocalJob& job, const PartKey& key) {
  if (job.view().record()->has_rescale()) return std::nullopt;
  for (StoredPart& part : job.store().Parts(key.second)) {
    if (part.block.get() == key.first) return std::move(part);
  }
  return std::nullopt;
}

bool IsIdle(LocalJob& job, const StoredPart& part) {
  return FindIdlePart(job, {part.block.get(), part.snapshot}).has_value();
}

}  // namespace

Scrubber::~Scrubber() {
  closing_.Notify();
  thread_.Join();
}

void Scrubber::Run() {
  std::map<PartKey, Instant> due;
  while (!closing_.Wait(absl::Seconds(1))) {
    const Instant now = Now();
    const std::map<PartKey, Instant> known = std::exchange(due, {});
    // Those that are due, the most overdue first. They are not held, so that saves can reuse them.
    std::multimap<Instant, std::pair<std::weak_ptr<LocalJob>, PartKey>> queue;
    for (const std::shared_ptr<LocalJob>& job : jobs_.All()) {
      for (const StoredPart& part : IdleParts(*job)) {
        const PartKey key{part.block.get(), part.snapshot};
        const auto found = known.find(key);
        due[key] = found == known.end() ? now + kRest : found->second;
        if (due[key] <= now) queue.emplace(due[key], std::pair(job, key));
      }
    }
    for (const auto& [since, entry] : queue) {
      const auto& [owner, key] = entry;
      const std::shared_ptr<LocalJob> job = owner.lock();
      if (job == nullptr) continue;
      if (const std::optional<StoredPart> part = FindIdlePart(*job, key)) Scrub(*job, *part);
      due[key] = Now() + kRest;
    }
  }
}

void Scrubber::Scrub(LocalJob& job, const StoredPart& part) {
  const std::vector<Contents::Piece>& pieces = part.contents->pieces();
  for (int next = 0; next < pieces.size() && !closing_.HasBeenNotified() && IsIdle(job, part);) {
    std::vector<int> batch;
    for (int64_t size_bytes = 0; next < pieces.size() && size_bytes < kBatchBytes; ++next) {
      batch.push_back(next);
      size_bytes += pieces[next].SizeBytes();
    }
    job.store().VerifyWhile(part, batch,
                            [&](int64_t size_bytes) { return AwaitTurn(job, part, size_bytes); });
  }
}

bool Scrubber::AwaitTurn(LocalJob& job, const StoredPart& part, int64_t size_bytes) {
  // Shorter waits add up until they are worth a sleep.
  constexpr auto kShortestSleep = absl::Milliseconds(10);
  constexpr absl::Duration kLongestSleep = absl::Milliseconds(50);
  MutexLock lock(&mutex_);  // The threads that hash a batch take turns.
  const Instant turn =
      std::max(paid_at_, Now()) + absl::Nanoseconds(size_bytes * 1'000'000'000 / bytes_per_second_);
  for (absl::Duration left; (left = turn - Now()) >= kShortestSleep;) {
    const absl::Duration pause = std::min(left, kLongestSleep);
    if (!IsIdle(job, part) || closing_.Wait(pause)) return false;
  }
  paid_at_ = turn;
  job.NoteScrubbed(size_bytes);
  return true;
}

}  // namespace ptc
