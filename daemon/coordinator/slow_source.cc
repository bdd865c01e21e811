#include "daemon/coordinator/slow_source.h"

#include <algorithm>

#include "daemon/snapshot/inventory.h"
#include "daemon/transport/chunk.h"

namespace ptc {
namespace {

// Longer windows measure slower links, and make tests rare, but notice a change later.
constexpr absl::Duration kLongestWindow = absl::Seconds(16);
// Planning again costs some calls and a check of all sources.
constexpr double kLeastSavedSeconds = 5;

// One chunk of `boxes`.
void ChooseSample(absl::Span<const TensorBox> boxes, v1::ReadRequest& chunk) {
  int64_t size_bytes = 0;
  for (const TensorBox& whole : boxes) {
    for (const Box& range : Slice(whole.box, kSliceBytes / whole.element_bytes)) {
      const TensorBox slice{whole.key, range, whole.element_bytes};
      size_bytes += slice.SizeBytes();
      if (size_bytes > kChunkBytes || chunk.slices_size() == kMaxSlicesPerChunk) return;
      ToProto(slice, *chunk.add_slices());
    }
  }
}

}  // namespace

std::optional<SlowSourceDetector::Suspicion> SlowSourceDetector::Observe(const Flows& flows,
                                                                         absl::Duration elapsed) {
  if (elapsed < window_start_ + window_) return std::nullopt;
  const std::optional<Laggard> laggard = FindLaggard(flows);
  at_window_start_ = flows;
  window_start_ = elapsed;
  window_ = std::min(2 * window_, kLongestWindow);
  if (!laggard) return std::nullopt;

  const double speed = kBetterSourceFactor * laggard->source_speed;
  int64_t replaceable_bytes = 0;
  const auto offers = FindOffers(*laggard, speed, replaceable_bytes);
  if (static_cast<double>(replaceable_bytes) <= kLeastSavedSeconds * laggard->speed) {
    return std::nullopt;
  }
  const auto& [holder, boxes] = *std::ranges::min_element(offers, {}, [&](const auto& offer) {
    return std::pair(tests_[offer.first], -SizeBytes(offer.second, offer.second.size()));
  });
  ++tests_[holder];
  Suspicion suspicion{laggard->ends.source, laggard->ends.receiver};
  suspicion.test.set_source(holder);
  suspicion.test.set_bytes_per_second(speed);
  *suspicion.test.mutable_chunk()->mutable_snapshot() = planned_.snapshot;
  ChooseSample(boxes, *suspicion.test.mutable_chunk());
  return suspicion;
}

std::optional<SlowSourceDetector::Laggard> SlowSourceDetector::FindLaggard(const Flows& flows) {
  std::optional<Laggard> laggard;
  double longest_seconds = 0;
  // By source.
  std::map<std::string, double> least_speeds;
  std::map<std::string, double> most_speeds;
  for (const auto& [ends, flow] : flows) {
    const v1::PrefetchReply::Flow& before = at_window_start_[ends];
    const double seconds = flow.busy_seconds() - before.busy_seconds();
    if (seconds <= 0) continue;
    const auto moved_bytes = static_cast<double>(flow.moved_bytes() - before.moved_bytes());
    // Chunks count only once they are whole, and all that are on their way may be nearly so.
    const auto unseen_bytes =
        static_cast<double>(std::min(flow.remaining_bytes(), kDirectStreams * kChunkBytes));
    const double speed = (moved_bytes + unseen_bytes) / seconds;
    least_speeds[ends.source] += moved_bytes / seconds;
    most_speeds[ends.source] += speed;
    if (flow.remaining_bytes() == 0 || known_slow_.contains(ends.source)) continue;
    if (const double left_seconds = static_cast<double>(flow.remaining_bytes()) / speed;
        left_seconds > longest_seconds) {
      longest_seconds = left_seconds;
      laggard = {ends, flow.remaining_bytes(), speed};
    }
  }
  for (const auto& [source, speed] : least_speeds) {
    shown_speeds_[source] = std::max(shown_speeds_[source], speed);
  }
  if (longest_seconds <= kLeastSavedSeconds) return std::nullopt;
  laggard->source_speed = most_speeds[laggard->ends.source];
  return laggard;
}

std::map<std::string, std::vector<TensorBox>> SlowSourceDetector::FindOffers(
    const Laggard& laggard, double speed, int64_t& replaceable_bytes) const {
  // By tensor. A receiver pulls in about the plan's order, so the last transfers are what remains.
  std::map<int, std::vector<Box>> gaps;
  const Plan& plan = planned_.plan;
  int64_t left_bytes = laggard.remaining_bytes;
  for (size_t i = plan.transfers.size(); i > 0 && left_bytes > 0; --i) {
    const Transfer& transfer = plan.transfers[i - 1];
    if (transfer.relayed || plan.nodes[transfer.source].name != laggard.ends.source ||
        plan.nodes[transfer.receiver].name != laggard.ends.receiver) {
      continue;
    }
    gaps[transfer.region.tensor].push_back(transfer.region.box);
    left_bytes -= BoxOf(*planned_.manifest, transfer.region).SizeBytes();
  }

  std::map<std::string, std::vector<TensorBox>> offers;
  std::map<int, std::vector<Box>> uncovered = gaps;
  // Part of the earliest of those transfers has arrived.
  replaceable_bytes = std::min<int64_t>(left_bytes, 0);
  for (const auto& [holder, regions] : planned_.holdings) {
    const auto shown = shown_speeds_.find(holder);
    if (holder == laggard.ends.source || known_slow_.contains(holder) ||
        (shown != shown_speeds_.end() && shown->second < speed)) {
      continue;
    }
    for (const auto& [tensor, held] : regions) {
      for (const Box& gap : gaps[tensor]) {
        const std::optional<Box> common = Intersect(gap, held);
        if (common) offers[holder].push_back(BoxOf(*planned_.manifest, {tensor, *common}));
      }
      for (const Box& found : Cover(uncovered[tensor], held)) {
        replaceable_bytes += BoxOf(*planned_.manifest, {tensor, found}).SizeBytes();
      }
    }
  }
  return offers;
}

}  // namespace ptc
