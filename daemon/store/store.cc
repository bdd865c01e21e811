#include "daemon/store/store.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "daemon/base/stored_format.h"
#include "ptc/status.h"

namespace ptc {
namespace {

// A peer that has not read for this long has finished.
constexpr absl::Duration kReaderPause = absl::Seconds(2);

absl::Status WriteLabel(const StoredPart& part) {
  v1::BlockLabel label;
  label.set_generation(part.snapshot.generation);
  label.set_step(part.snapshot.step);
  if (part.rank) label.set_rank(*part.rank);
  if (part.extra_under) label.set_extra_under(*part.extra_under);
  label.set_brought_by(part.brought_by);
  if (part.layout != nullptr) label.set_layout(*part.layout);
  if (part.digests != nullptr) {
    label.mutable_digests()->Assign(part.digests->begin(), part.digests->end());
  }
  // Serialised messages merge when they are joined.
  return part.block->WriteLabel(Encode(std::move(label)) + part.contents->label());
}

// Takes out the pieces that begin at these offsets, and returns how many there were.
size_t RemovePieces(StoredPart& part, const absl::flat_hash_set<int64_t>& offsets_bytes) {
  const std::vector<Contents::Piece>& all = part.contents->pieces();
  std::vector<Contents::Piece> pieces;
  std::vector<uint64_t> digests;
  for (size_t i = 0; i < all.size(); ++i) {
    if (offsets_bytes.contains(all[i].view.offset_bytes)) continue;
    pieces.push_back(all[i]);
    digests.push_back((*part.digests)[i]);
  }
  const size_t removed = all.size() - pieces.size();
  part.contents = std::make_shared<Contents>(std::move(pieces));
  part.digests = std::make_shared<std::vector<uint64_t>>(std::move(digests));
  part.layout.reset();
  return removed;
}

}  // namespace

absl::StatusOr<std::optional<StoredPart>> StoredPart::Adopt(std::shared_ptr<Block> block) {
  const std::optional<std::string> text = block->ReadLabel();
  if (!text) return std::nullopt;
  PTC_ASSIGN_OR_RETURN(const auto label, Decode<v1::BlockLabel>(*text, "a block's label"));
  PTC_ASSIGN_OR_RETURN(Contents contents, Contents::FromLabel(label, block->size_bytes()));
  block->SetSize(std::min(WholePages(contents.EndBytes()), block->capacity_bytes()));
  StoredPart part{{label.generation(), label.step()},
                  label.has_rank() ? std::optional(label.rank()) : std::nullopt,
                  std::move(block),
                  std::make_shared<Contents>(std::move(contents))};
  if (label.has_extra_under()) part.extra_under = label.extra_under();
  part.brought_by = label.brought_by();
  if (!label.layout().empty()) part.layout = std::make_shared<std::string>(label.layout());
  if (label.digests().empty()) return part;
  if (label.digests_size() != label.pieces_size()) {
    return absl::DataLossError("a block's label is damaged");
  }
  part.digests =
      std::make_shared<std::vector<uint64_t>>(label.digests().begin(), label.digests().end());
  return part;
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
        located.pieces.push_back(piece_index);
      }
    }
  }
  return located;
}

absl::Status Store::Add(StoredPart part) {
  if (!part.block->HasLabel()) PTC_RETURN_IF_ERROR(WriteLabel(part));
  MutexLock lock(&mutex_);
  // Readers prefer earlier parts, so the latest rescale's, which may be unchecked, come last.
  std::vector<StoredPart>& parts = snapshots_[part.snapshot].parts;
  const auto place = std::ranges::upper_bound(parts, part.brought_by, {}, &StoredPart::brought_by);
  parts.insert(place, std::move(part));
  return absl::OkStatus();
}

StoredPart* Store::Find(const StoredPart& part) {
  const auto it = snapshots_.find(part.snapshot);
  if (it == snapshots_.end()) return nullptr;
  const auto found = std::ranges::find(it->second.parts, part.block, &StoredPart::block);
  return found == it->second.parts.end() ? nullptr : &*found;
}

std::shared_ptr<const std::vector<uint64_t>> Store::Digest(const StoredPart& part) {
  if (part.digests != nullptr) return part.digests;
  const std::vector<int> all = part.contents->Select({});
  auto digests =
      std::make_shared<const std::vector<uint64_t>>(DigestPieces(*part.block, *part.contents, all));
  MutexLock lock(&mutex_);
  if (StoredPart* own = Find(part); own != nullptr && own->digests == nullptr) {
    own->digests = digests;
    WriteLabel(*own).IgnoreError();  // Then only the next daemon lacks them.
  }
  return digests;
}

bool Store::Verify(const StoredPart& part, absl::Span<const int> pieces,
                   SharedDigests::Check* check) {
  if (part.digests == nullptr) return true;
  const std::vector<uint64_t> actual = DigestPieces(*part.block, *part.contents, pieces, check);
  return Compare(part, pieces, std::vector<std::optional<uint64_t>>(actual.begin(), actual.end()));
}

void Store::VerifyWhile(const StoredPart& part, absl::Span<const int> pieces,
                        HashProgress progress) {
  if (part.digests == nullptr) return;
  Compare(part, pieces, DigestPiecesWhile(*part.block, *part.contents, pieces, progress));
}

bool Store::Compare(const StoredPart& part, absl::Span<const int> pieces,
                    absl::Span<const std::optional<uint64_t>> actual) {
  absl::flat_hash_set<int64_t> corrupt;
  for (size_t i = 0; i < pieces.size(); ++i) {
    if (!actual[i] || actual[i] == (*part.digests)[pieces[i]]) continue;
    corrupt.insert(part.contents->pieces()[pieces[i]].view.offset_bytes);
  }
  if (corrupt.empty()) return true;
  MutexLock lock(&mutex_);
  if (StoredPart* own = Find(part)) {
    const size_t removed = RemovePieces(*own, corrupt);
    snapshots_[part.snapshot].corruptions += removed;
    corruptions_ += removed;
    WriteLabel(*own).IgnoreError();  // Then the next daemon finds them again.
    if (std::ranges::count(damaged_, part.snapshot) == 0) damaged_.push_back(part.snapshot);
    if (damage_ != nullptr) damage_->Raise();
  }
  return false;
}

int64_t Store::Corruptions(SnapshotId snapshot) const {
  MutexLock lock(&mutex_);
  const auto it = snapshots_.find(snapshot);
  return it == snapshots_.end() ? 0 : it->second.corruptions;
}

int64_t Store::Corruptions() const {
  MutexLock lock(&mutex_);
  return corruptions_;
}

std::vector<SnapshotId> Store::TakeDamaged() {
  MutexLock lock(&mutex_);
  return std::exchange(damaged_, {});
}

std::vector<StoredPart> Store::Parts(SnapshotId snapshot) const {
  MutexLock lock(&mutex_);
  const auto it = snapshots_.find(snapshot);
  return it == snapshots_.end() ? std::vector<StoredPart>() : it->second.parts;
}

std::vector<StoredPart> Store::PartsForPeer(SnapshotId snapshot) {
  MutexLock lock(&mutex_);
  const auto it = snapshots_.find(snapshot);
  if (it == snapshots_.end()) return {};
  it->second.last_read = Now();
  return it->second.parts;
}

void Store::Retain(absl::FunctionRef<bool(SnapshotId)> needed, Instant now) {
  MutexLock lock(&mutex_);
  bool spared = false;
  std::erase_if(snapshots_, [&](const auto& entry) {
    const auto& [snapshot, held] = entry;
    if (needed(snapshot)) return false;
    if (now < held.last_read + kReaderPause && !std::exchange(spared, true)) return false;
    for (const StoredPart& part : held.parts) part.block->RemoveLabel();
    return true;
  });
}

void Store::ForgetReaders(SnapshotId snapshot) {
  MutexLock lock(&mutex_);
  if (const auto it = snapshots_.find(snapshot); it != snapshots_.end()) {
    it->second.last_read = Instant::InfinitePast();
  }
}

bool Store::Drop(SnapshotId snapshot, absl::FunctionRef<bool(const StoredPart&)> dropped) {
  MutexLock lock(&mutex_);
  const auto it = snapshots_.find(snapshot);
  if (it == snapshots_.end()) return false;
  const size_t count = std::erase_if(it->second.parts, [&](const StoredPart& part) {
    if (!dropped(part)) return false;
    part.block->RemoveLabel();
    return true;
  });
  return count > 0;
}

std::map<int, int> Store::CountByRank(absl::FunctionRef<bool(SnapshotId)> counted) const {
  MutexLock lock(&mutex_);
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
  MutexLock lock(&mutex_);
  int64_t total_bytes = 0;
  for (const auto& [snapshot, held] : snapshots_) {
    if (!counted(snapshot)) continue;
    for (const StoredPart& part : held.parts) total_bytes += part.block->size_bytes();
  }
  return total_bytes;
}

}  // namespace ptc
