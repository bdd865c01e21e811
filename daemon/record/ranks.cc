#include "daemon/record/ranks.h"

#include <algorithm>
#include <list>
#include <mutex>
#include <utility>

namespace ptc {
namespace {

std::shared_ptr<const Ranks> Parse(const std::string& devices) {
  auto ranks = std::make_shared<Ranks>();
  ranks->devices = ParseDevices(devices).value_or(std::vector<Device>());
  ranks->nodes = NodesOf(ranks->devices);
  for (int rank = 0; rank < std::ssize(ranks->devices); ++rank) {
    ranks->by_node[ranks->devices[rank].node].push_back(rank);
  }
  return ranks;
}

}  // namespace

absl::Span<const int> Ranks::On(const std::string& node) const {
  const auto found = by_node.find(node);
  return found == by_node.end() ? absl::Span<const int>() : found->second;
}

std::shared_ptr<const Ranks> RanksOf(const std::string& devices) {
  constexpr size_t kShortBytes = 128;
  constexpr size_t kRemembered = 64;
  if (devices.size() <= kShortBytes) return Parse(devices);

  using Entry = std::pair<std::string, std::shared_ptr<const Ranks>>;
  // Not the runtime's, so that what is remembered cannot change the course of a simulation.
  static std::mutex mutex;
  // The most recently used comes first. Threads may outlive main, so it is never destroyed.
  static auto* const known = new std::list<Entry>();
  const std::scoped_lock lock(mutex);
  if (const auto found = std::ranges::find(*known, devices, &Entry::first); found != known->end()) {
    known->splice(known->begin(), *known, found);
  } else {
    known->emplace_front(devices, Parse(devices));
    if (known->size() > kRemembered) known->pop_back();
  }
  return known->front().second;
}

std::shared_ptr<const Ranks> RanksOf(const v1::JobRecord& job) {
  return RanksOf(job.generation().devices());
}

}  // namespace ptc
