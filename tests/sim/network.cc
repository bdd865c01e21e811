#include "tests/sim/network.h"

#include <algorithm>

namespace ptc::sim {

void Network::Cut(const std::string& from, const std::string& to, Instant until) {
  if (from != to) cuts_[{from, to}] = std::max(OneWayUntil(from, to), until);
}

Instant Network::OneWayUntil(const std::string& from, const std::string& to) const {
  const auto cut = cuts_.find({from, to});
  return cut == cuts_.end() ? Instant::InfinitePast() : cut->second;
}

Instant Network::CutUntil(const std::string& a, const std::string& b) const {
  return std::max(OneWayUntil(a, b), OneWayUntil(b, a));
}

bool Network::Strikes(double chance, const char* fault) {
  if (!world_.scheduler.Chance(chance)) return false;
  ++world_.counts[fault];
  return true;
}

std::optional<absl::Duration> Network::Trip(const std::string& from, const std::string& to) {
  Scheduler& scheduler = world_.scheduler;
  if (from == to) return scheduler.Between(absl::Microseconds(20), absl::Microseconds(200));
  if (Strikes(noise_.loss, "message fault: lost")) return std::nullopt;
  absl::Duration time = scheduler.Between(absl::Microseconds(500), absl::Microseconds(1500));
  if (Strikes(noise_.delay, "message fault: delayed")) {
    time += scheduler.Between(absl::ZeroDuration(), absl::Seconds(scheduler.Chance(0.1) ? 2 : 0.1));
  }
  return time + std::max(OneWayUntil(from, to) - Now(), absl::ZeroDuration());
}

bool Network::Duplicates() { return Strikes(noise_.duplication, "message fault: duplicated"); }

}  // namespace ptc::sim
