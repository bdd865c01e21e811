#include "ptc/layout/flat_layout.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "ptc/rounding.h"

namespace ptc {
namespace {

// In elements. Megatron aligns each parameter, and DeepSpeed each rank's part.
constexpr int64_t kMegatronAlignment = 64;
constexpr int64_t kZeroAlignment = 2;

}  // namespace

FlatLayout::FlatLayout(const FlatBuffer::Packing& packing, AxisGroup axes, AxisGroup stages,
                       std::vector<Member> members)
    : packing_(packing),
      axes_(std::move(axes)),
      stages_(std::move(stages)),
      members_(std::move(members)) {}

std::vector<int> FlatLayout::Order(int rank) const {
  std::vector<int> order;
  for (int member = 0; member < members_.size(); ++member) {
    if (members_[member].layout.Holds(rank)) order.push_back(member);
  }
  if (stages_.size() > 1 && stages_.Coordinate(rank) == stages_.size() - 1) {
    // There it is the output layer's weight, the model's last parameter.
    std::ranges::sort(order, {}, [&](int member) {
      return std::pair(members_[member].shared_embedding, member);
    });
  }
  if (packing_.style == FlatBuffer::Style::kMegatron) std::reverse(order.begin(), order.end());
  if (!packing_.round_robin) return order;
  std::vector<int> dealt;
  for (size_t first = 0; first < std::min<size_t>(axes_.size(), order.size()); ++first) {
    for (size_t index = first; index < order.size(); index += axes_.size()) {
      dealt.push_back(order[index]);
    }
  }
  return dealt;
}

const FlatLayout::Buffer& FlatLayout::BufferOf(int rank) const {
  const auto [entry, is_new] = buffers_.try_emplace(axes_.Remainder(rank));
  Buffer& buffer = entry->second;
  if (!is_new) return buffer;

  const int64_t ranks = axes_.size();
  int64_t alignment = 1;
  int64_t multiple = ranks;
  int64_t capacity = INT64_MAX;
  switch (packing_.style) {
    case FlatBuffer::Style::kZero1:
      multiple = kZeroAlignment * ranks;
      break;
    case FlatBuffer::Style::kZero3:
      capacity = 0;
      break;
    case FlatBuffer::Style::kMegatron:
      alignment = kMegatronAlignment;
      multiple = std::lcm(ranks, packing_.bucket_multiple);
      if (stages_.Coordinate(rank) == 0) {
        capacity = std::max(packing_.bucket_size, packing_.bucket_size_per_rank * ranks);
      }
      break;
  }

  buffer.slots.resize(members_.size());
  std::vector<int> open;
  int64_t end = 0;
  const auto close_bucket = [&] {
    end = RoundUp(end, multiple);
    for (const int member : open) buffer.slots[member].bucket = {buffer.length, end};
    buffer.length = end;
    open.clear();
  };
  for (const int member : Order(rank)) {
    const bool alone = members_[member].shared_embedding && stages_.size() > 1;
    if (alone) close_bucket();
    const int64_t begin = RoundUp(end, alignment);
    end = begin + Volume(members_[member].layout.ArrayOf(rank).Shape());
    buffer.slots[member].elements = {begin, end};
    open.push_back(member);
    if (alone || end - buffer.length >= capacity) close_bucket();
  }
  close_bucket();
  return buffer;
}

int64_t FlatLayout::Length(int rank) const { return BufferOf(rank).length / axes_.size(); }

void FlatLayout::AppendPieces(const Layout& layout, int rank, int tensor,
                              std::vector<Piece>& pieces) const {
  const Slot& slot = BufferOf(rank).slots[layout.member];
  const int64_t part_size = slot.bucket.size() / axes_.size();
  const int64_t part_begin = slot.bucket.begin + part_size * axes_.Coordinate(rank);
  const int64_t begin = std::max(part_begin, slot.elements.begin);
  const int64_t end = std::min(part_begin + part_size, slot.elements.end);
  if (begin >= end) return;
  layout.ArrayOf(rank).AppendPieces(tensor,
                                    {begin - slot.elements.begin, end - slot.elements.begin},
                                    slot.bucket.begin / axes_.size() + begin - part_begin, pieces);
}

std::string FlatLayout::Signature() const {
  std::string text = absl::StrCat(
      static_cast<int>(packing_.style), packing_.round_robin ? "r" : " ", packing_.bucket_size, " ",
      packing_.bucket_size_per_rank, " ", packing_.bucket_multiple, " ");
  axes_.AppendSignature(text);
  for (const Member& member : members_) {
    absl::StrAppend(&text, member.shared_embedding ? "!" : ";", member.layout.Signature());
  }
  return text;
}

}  // namespace ptc
