#include "tests/sim/training.h"

#include <algorithm>

namespace ptc::sim {

bool Collective::Meet(int rank, int64_t step) {
  const MutexLock lock(&mutex_);
  reached_[rank] = step;
  mutex_.Await([&] { return broken_ || this->step() >= step; }, absl::Minutes(1));
  if (this->step() < step) return false;
  if (!begun_) begun_ = Now();
  return true;
}

void Collective::Leave() {
  const MutexLock lock(&mutex_);
  broken_ = true;
}

int64_t Collective::step() const { return std::ranges::min(reached_); }

}  // namespace ptc::sim
