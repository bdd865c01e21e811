// Each chore in turn is taken back and poured over its nodes again, like water. That lowers a
// convex sum of the nodes' loads, whose minimum is also the division with the lowest peak.

#include "ptc/plan/load_balance.h"

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <utility>

namespace ptc {
namespace {

constexpr double kCloseEnough = 1.005;
// Rounds are limited by work, not by time, so that plans are deterministic.
constexpr int64_t kMinRounds = 4;
constexpr int64_t kMaxRounds = 200;
constexpr int64_t kMaxSteps = 4'000'000;

void Pour(const Chore& chore, absl::Span<const double> speeds, std::vector<double>& shares,
          std::vector<double>& loads) {
  std::vector<std::pair<double, int>> levels;
  levels.reserve(shares.size());
  for (size_t index = 0; index < shares.size(); ++index) {
    const int node = chore.nodes[index];
    loads[node] -= shares[index];
    levels.emplace_back(loads[node] / speeds[node], node);
  }
  std::sort(levels.begin(), levels.end());
  double bytes = chore.bytes;
  double speed = 0;
  for (const auto& [level, node] : levels) {
    if (speed > 0 && level >= bytes / speed) break;
    bytes += loads[node];
    speed += speeds[node];
  }
  for (size_t index = 0; index < shares.size(); ++index) {
    const int node = chore.nodes[index];
    shares[index] = std::max(0.0, bytes / speed * speeds[node] - loads[node]);
    loads[node] += shares[index];
  }
}

// Any set of nodes must do the chores that no other node can. At the optimum, the set of the
// busiest nodes gives a bound that is met.
double LowerBound(absl::Span<const Chore> chores, absl::Span<const double> speeds,
                  const std::vector<double>& loads) {
  std::vector<int> busiest(loads.size());
  std::iota(busiest.begin(), busiest.end(), 0);
  std::sort(busiest.begin(), busiest.end(), [&](int a, int b) {
    return std::pair(loads[a] / speeds[a], a) > std::pair(loads[b] / speeds[b], b);
  });
  std::vector<int> places(loads.size());
  for (int place = 0; place < busiest.size(); ++place) places[busiest[place]] = place;
  std::vector<double> confined(loads.size());
  for (const Chore& chore : chores) {
    int last = 0;
    for (const int node : chore.nodes) last = std::max(last, places[node]);
    confined[last] += chore.bytes;
  }
  double bytes = 0;
  double speed = 0;
  double bound = 0;
  for (size_t place = 0; place < busiest.size(); ++place) {
    bytes += confined[place];
    speed += speeds[busiest[place]];
    bound = std::max(bound, bytes / speed);
  }
  return bound;
}

}  // namespace

Balance BalanceLoad(absl::Span<const Chore> chores, absl::Span<const double> speeds) {
  Balance balance;
  int64_t steps = speeds.size();
  for (const Chore& chore : chores) {
    balance.bytes.emplace_back(chore.nodes.size());
    steps += chore.nodes.size();
  }
  // Those with the least choice go first.
  std::vector<int> order(chores.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](int a, int b) {
    return std::pair(chores[a].nodes.size(), a) < std::pair(chores[b].nodes.size(), b);
  });
  std::vector<double> loads(speeds.size());
  for (int64_t round = std::clamp(kMaxSteps / steps, kMinRounds, kMaxRounds); round > 0; --round) {
    for (const int chore : order) Pour(chores[chore], speeds, balance.bytes[chore], loads);
    balance.seconds = 0;
    for (size_t node = 0; node < loads.size(); ++node) {
      balance.seconds = std::max(balance.seconds, loads[node] / speeds[node]);
    }
    balance.lower_bound_seconds =
        std::max(balance.lower_bound_seconds, LowerBound(chores, speeds, loads));
    if (balance.seconds <= kCloseEnough * balance.lower_bound_seconds) break;
  }
  return balance;
}

}  // namespace ptc
