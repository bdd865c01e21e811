#pragma once

#include <chrono>
#include <compare>

#include "absl/time/time.h"

namespace ptc {

// A moment on a monotonic clock, for deadlines and stopwatches. Unlike an absl::Time it does not
// jump when the system's clock is set, and it means nothing to another machine.
class Instant {
 public:
  // The infinite past.
  constexpr Instant() = default;
  constexpr explicit Instant(absl::Duration since_boot) : since_boot_(since_boot) {}
  static constexpr Instant InfinitePast() { return {}; }
  static constexpr Instant InfiniteFuture() { return Instant(absl::InfiniteDuration()); }

  constexpr absl::Duration since_boot() const { return since_boot_; }

  friend Instant operator+(Instant a, absl::Duration b) { return Instant(a.since_boot_ + b); }
  friend Instant operator-(Instant a, absl::Duration b) { return Instant(a.since_boot_ - b); }
  friend absl::Duration operator-(Instant a, Instant b) { return a.since_boot_ - b.since_boot_; }
  friend bool operator==(const Instant&, const Instant&) = default;
  friend std::strong_ordering operator<=>(const Instant&, const Instant&) = default;

 private:
  absl::Duration since_boot_ = -absl::InfiniteDuration();
};

// By the machine's monotonic clock. The daemon asks its runtime instead: daemon/base/runtime.h.
inline Instant SteadyNow() {
  return Instant(absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch()));
}

}  // namespace ptc
