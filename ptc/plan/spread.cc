#include "ptc/plan/spread.h"

#include <algorithm>

#include "ptc/geometry/overlay.h"

namespace ptc {

int SpreadBuilder::Add(int group, std::vector<Box> boxes) {
  boxes = Coalesce(std::move(boxes));
  if (boxes.empty()) return -1;
  const auto [entry, is_new] = shares_.try_emplace(boxes, spread_.size());
  if (is_new) spread_.push_back({std::move(boxes)});
  Join(group, entry->second);
  return entry->second;
}

void SpreadBuilder::Join(int group, int share) {
  if (share >= 0) spread_[share].groups.push_back(group);
}

RankGroups::RankGroups(std::vector<std::vector<int>> ranks) : ranks_(std::move(ranks)) {
  for (int group = 0; group < size(); ++group) {
    for (const int rank : ranks_[group]) {
      if (rank >= groups_by_rank_.size()) groups_by_rank_.resize(rank + 1);
      groups_by_rank_[rank].push_back(group);
    }
  }
}

Spread RankGroups::SpreadOf(const Layout& layout) const {
  SpreadBuilder builder;
  if (layout.owner_rank) {
    if (*layout.owner_rank >= groups_by_rank_.size()) return {};
    for (const int group : groups_by_rank_[*layout.owner_rank]) {
      builder.Add(group, {WholeBox(layout.shape)});
    }
    return std::move(builder).Finish();
  }
  // Groups whose ranks have the same shard numbers need their boxes worked out only once.
  absl::flat_hash_map<std::vector<int>, int> shares;
  std::vector<int> numbers;
  std::vector<int> holders;
  for (int group = 0; group < size(); ++group) {
    numbers.clear();
    holders.clear();
    for (const int rank : ranks_[group]) {
      if (!layout.Holds(rank)) continue;
      const int number = layout.ShardNumber(rank);
      if (!numbers.empty() && numbers.back() == number) continue;
      numbers.push_back(number);
      holders.push_back(rank);
    }
    if (numbers.empty()) continue;
    const auto [entry, is_new] = shares.try_emplace(numbers);
    if (is_new) {
      std::vector<Box> boxes;
      for (const int rank : holders) layout.AppendBoxes(rank, boxes);
      entry->second = builder.Add(group, std::move(boxes));
    } else {
      builder.Join(group, entry->second);
    }
  }
  return std::move(builder).Finish();
}

void VisitCells(
    const Spread& held, const Spread& wanted,
    absl::FunctionRef<void(const Box&, absl::Span<const int>, absl::Span<const int>)> visit) {
  std::vector<LabelledBox> boxes;
  int label = 0;
  for (const Spread* spread : {&held, &wanted}) {
    for (const Share& share : *spread) {
      for (const Box& box : share.boxes) boxes.push_back({&box, label});
      ++label;
    }
  }
  const int held_count = held.size();
  std::vector<int> wanted_shares;
  Overlay(boxes, [&](const Box& cell, absl::Span<const int> labels) {
    const int* const middle = std::lower_bound(labels.begin(), labels.end(), held_count);
    wanted_shares.assign(middle, labels.end());
    for (int& share : wanted_shares) share -= held_count;
    visit(cell, labels.first(middle - labels.begin()), wanted_shares);
  });
}

}  // namespace ptc
