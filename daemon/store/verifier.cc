#include "daemon/store/verifier.h"

#include <chrono>
#include <functional>
#include <thread>

#include "daemon/base/fault_point.h"

namespace ptc {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kForgetAfter = std::chrono::seconds(30);

}  // namespace

// The verifier's mutex guards all but the counter.
struct Verifier::Check {
  Clock::time_point forget_at;
  // Once set, it stays so, and the check never counts as done.
  bool abandoned = false;
  bool ended = false;
  std::atomic<int64_t> verified_bytes = 0;
  std::thread thread;
};

Verifier::Verifier(Store& store) : store_(store) {}

Verifier::~Verifier() {
  absl::MutexLock lock(&mutex_);
  for (const auto& [id, check] : checks_) check->abandoned = true;
  for (const auto& [id, check] : checks_) {
    mutex_.Await(absl::Condition(&check->ended));
    if (check->thread.joinable()) check->thread.join();
  }
}

Verifier::Progress Verifier::Poll(uint64_t id, SnapshotId snapshot, const TensorKeys& keys,
                                  absl::Duration wait) {
  absl::MutexLock lock(&mutex_);
  const Clock::time_point now = Clock::now();
  std::erase_if(checks_, [&](const auto& entry) {
    Check& known = *entry.second;
    if (known.ended && known.thread.joinable()) known.thread.join();
    return known.ended && (known.abandoned || now > known.forget_at);
  });
  if (!checks_.contains(id)) {
    Check& begun = *(checks_[id] = std::make_shared<Check>());
    begun.thread = std::thread(&Verifier::Run, this, std::ref(begun), snapshot, keys);
  }
  const std::shared_ptr<Check> check = checks_[id];
  check->forget_at = now + kForgetAfter;
  mutex_.AwaitWithTimeout(absl::Condition(&check->ended), wait);
  return {check->ended && !check->abandoned, check->verified_bytes};
}

void Verifier::Run(Check& check, SnapshotId snapshot, const TensorKeys& keys) {
  const auto progress = [&](int64_t size_bytes) {
    check.verified_bytes += size_bytes;
    verified_bytes_ += size_bytes;
    absl::MutexLock lock(&mutex_);
    check.abandoned |= Clock::now() > check.forget_at;
    return !check.abandoned;
  };
  for (const StoredPart& part : store_.Parts(snapshot)) {
    FaultPoint("verify.part");
    store_.VerifyWhile(part, part.contents->Select(keys), progress);
  }
  absl::MutexLock lock(&mutex_);
  check.ended = true;
}

}  // namespace ptc
