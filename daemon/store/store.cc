#include "daemon/store/store.h"

#include "absl/time/clock.h"
#include "daemon/store/stored_format.h"
#include "ptc/status.h"

namespace ptc {
namespace {

// A peer that has not read for this long has finished.
constexpr absl::Duration kReaderPause = absl::Seconds(2);

}  // namespace

absl::StatusOr<std::optional<StoredPart>> StoredPart::Adopt(std::shared_ptr<Block> block) {
  const std::optional<std::string> text = block->ReadLabel();
  if (!text) return std::nullopt;
  PTC_ASSIGN_OR_RETURN(const auto label, Decode<v1::BlockLabel>(*text, "a block's label"));
  PTC_ASSIGN_OR_RETURN(Contents contents, Contents::FromLabel(label, block->size_bytes()));
  return StoredPart{{label.generation(), label.step()},
                    label.has_rank() ? std::optional(label.rank()) : std::nullopt,
                    std::move(block),
                    std::make_shared<Contents>(std::move(contents))};
}

std::vector<Box> Cover(std::vector<Box>& gaps, const Box& offered) {
  std::vector<Box> covered;
  std::vector<Box> rest;
  for (Box& gap : gaps) {
    if (std::optional<Box> found = Intersect(gap, offered)) {
      for (Box& box : Subtract(gap, {*found})) rest.push_back(std::move(box));
      covered.push_back(*std::move(found));
    } else {
      rest.push_back(std::move(gap));
    }
  }
  gaps = std::move(rest);
  return covered;
}

Located Locate(absl::Span<const StoredPart> parts, const std::string& key, const View& target,
               int element_bytes) {
  Located located{.missing = {target.box}};
  for (int index = 0; index < parts.size() && !located.missing.empty(); ++index) {
    const Contents& contents = *parts[index].contents;
    for (const int piece_index : contents.Find(key)) {
      const Contents::Piece& piece = contents.pieces()[piece_index];
      if (piece.element_bytes != element_bytes || piece.view.box.size() != target.box.size()) {
        continue;
      }
      for (const Box& found : Cover(located.missing, piece.view.box)) {
        located.copies.push_back({index, MakeCopy(piece.view, target, found, element_bytes)});
      }
    }
  }
  return located;
}

absl::Status Store::Add(StoredPart part) {
  if (!part.block->HasLabel()) {
    v1::BlockLabel label;
    label.set_generation(part.snapshot.generation);
    label.set_step(part.snapshot.step);
    if (part.rank) label.set_rank(*part.rank);
    // Serialised messages merge when they are joined.
    PTC_RETURN_IF_ERROR(part.block->WriteLabel(Encode(label) + part.contents->label()));
  }
  absl::MutexLock lock(&mutex_);
  snapshots_[part.snapshot].parts.push_back(std::move(part));
  return absl::OkStatus();
}

std::vector<StoredPart> Store::Parts(SnapshotId snapshot) const {
  absl::MutexLock lock(&mutex_);
  const auto it = snapshots_.find(snapshot);
  return it == snapshots_.end() ? std::vector<StoredPart>() : it->second.parts;
}

std::vector<StoredPart> Store::PartsForPeer(SnapshotId snapshot) {
  absl::MutexLock lock(&mutex_);
  const auto it = snapshots_.find(snapshot);
  if (it == snapshots_.end()) return {};
  it->second.last_read = absl::Now();
  return it->second.parts;
}

void Store::Retain(absl::FunctionRef<bool(SnapshotId)> needed, absl::Time now) {
  absl::MutexLock lock(&mutex_);
  bool spared = false;
  std::erase_if(snapshots_, [&](const auto& entry) {
    const auto& [snapshot, held] = entry;
    if (needed(snapshot)) return false;
    if (now < held.last_read + kReaderPause && !std::exchange(spared, true)) return false;
    for (const StoredPart& part : held.parts) part.block->RemoveLabel();
    return true;
  });
}

bool Store::DropExtras(SnapshotId snapshot, int64_t placed_by) {
  absl::MutexLock lock(&mutex_);
  const auto it = snapshots_.find(snapshot);
  if (it == snapshots_.end()) return false;
  const size_t dropped = std::erase_if(it->second.parts, [&](const StoredPart& part) {
    if (part.extra_under != placed_by) return false;
    part.block->RemoveLabel();
    return true;
  });
  return dropped > 0;
}

std::map<int, int> Store::CountByRank(absl::FunctionRef<bool(SnapshotId)> counted) const {
  absl::MutexLock lock(&mutex_);
  std::map<int, int> counts;
  for (const auto& [snapshot, held] : snapshots_) {
    if (!counted(snapshot)) continue;
    for (const StoredPart& part : held.parts) {
      if (part.rank) ++counts[*part.rank];
    }
  }
  return counts;
}

int64_t Store::SizeBytes(absl::FunctionRef<bool(SnapshotId)> counted) const {
  absl::MutexLock lock(&mutex_);
  int64_t total_bytes = 0;
  for (const auto& [snapshot, held] : snapshots_) {
    if (!counted(snapshot)) continue;
    for (const StoredPart& part : held.parts) total_bytes += part.block->size_bytes();
  }
  return total_bytes;
}

}  // namespace ptc
