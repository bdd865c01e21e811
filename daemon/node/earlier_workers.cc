#include "daemon/node/earlier_workers.h"

#include <algorithm>

#include "ptc/instant.h"

namespace ptc {
namespace {

// No longer than a rescale's default deadline, which would otherwise fail for want of a snapshot.
constexpr absl::Duration kPresumedAliveTime = absl::Minutes(4);

}  // namespace

EarlierWorkers::EarlierWorkers(const v1::JobRecord& job, absl::Span<const StoredPart> adopted,
                               Instant now)
    : presumed_alive_until_(job.snapshots().empty() ? now + kPresumedAliveTime
                                                    : Instant::InfinitePast()) {
  traces_.reserve(adopted.size());
  for (const StoredPart& part : adopted) {
    const bool current = part.snapshot.generation == job.generation().number();
    traces_.push_back({part.block, current ? part.rank : std::nullopt});
  }
}

bool EarlierWorkers::MayBeAlive(int rank, Instant now) const {
  const auto own = [&](const Trace& trace) { return trace.saved_by == rank; };
  const bool has_saved = std::ranges::any_of(traces_, own);
  if (!has_saved && now < presumed_alive_until_) return true;
  // A rank that has only loaded may have read any block; one that has saved is known by its own.
  return std::ranges::any_of(traces_, [&](const Trace& trace) {
    const std::shared_ptr<const Block> block = trace.block.lock();
    return (!has_saved || own(trace)) && block != nullptr && block->InUseElsewhere();
  });
}

}  // namespace ptc
