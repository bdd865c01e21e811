#include "daemon/store/verifier.h"

#include <functional>

#include "daemon/base/fault_point.h"
#include "daemon/base/thread.h"

namespace ptc {
namespace {

constexpr auto kForgetAfter = absl::Seconds(30);

}  // namespace

// The verifier's mutex guards all but the counter.
struct Verifier::Check {
  Instant forget_at;
  // Once set, it stays so, and the check never counts as done.
  bool abandoned = false;
  bool ended = false;
  std::atomic<int64_t> verified_bytes = 0;
  Thread thread;
};

Verifier::Verifier(Store& store) : store_(store) {}

Verifier::~Verifier() {
  MutexLock lock(&mutex_);
  for (const auto& [id, check] : checks_) check->abandoned = true;
  for (const auto& [id, check] : checks_) {
    mutex_.Await([&] { return check->ended; });
    check->thread.Join();
  }
}

Verifier::Progress Verifier::Poll(uint64_t id, SnapshotId snapshot, const TensorKeys& keys,
                                  absl::Duration wait) {
  MutexLock lock(&mutex_);
  const Instant now = Now();
  std::erase_if(checks_, [&](const auto& entry) {
    Check& known = *entry.second;
    if (known.ended && known.thread.joinable()) known.thread.Join();
    return known.ended && (known.abandoned || now > known.forget_at);
  });
  if (!checks_.contains(id)) {
    Check& begun = *(checks_[id] = std::make_shared<Check>());
    begun.thread = Thread(&Verifier::Run, this, std::ref(begun), snapshot, keys);
  }
  const std::shared_ptr<Check> check = checks_[id];
  check->forget_at = now + kForgetAfter;
  mutex_.Await([&] { return check->ended; }, wait);
  return {check->ended && !check->abandoned, check->verified_bytes};
}

void Verifier::Run(Check& check, SnapshotId snapshot, const TensorKeys& keys) {
  const auto progress = [&](int64_t size_bytes) {
    check.verified_bytes += size_bytes;
    verified_bytes_ += size_bytes;
    MutexLock lock(&mutex_);
    check.abandoned |= Now() > check.forget_at;
    return !check.abandoned;
  };
  for (const StoredPart& part : store_.Parts(snapshot)) {
    FaultPoint("verify.part");
    store_.VerifyWhile(part, part.contents->Select(keys), progress);
  }
  MutexLock lock(&mutex_);
  check.ended = true;
}

}  // namespace ptc
