#include "ptc/plan/node_order.h"

#include <algorithm>
#include <deque>
#include <map>
#include <numeric>
#include <utility>

#include "ptc/plan/assignment.h"

namespace ptc {
namespace {

std::vector<int> Sequence(int begin, int count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), begin);
  return numbers;
}

// How much of what each run wants each node has, for one class of tensors.
struct Affinity {
  // The groups of each share: positions in the list of nodes, and runs.
  std::vector<std::vector<int>> rows;
  std::vector<std::vector<int>> columns;
  // Bytes, by share of `rows` and share of `columns`.
  Gains::Sparse common;

  int64_t CountPairs() const {
    int64_t pairs = 0;
    for (const auto& [shares, bytes] : common) {
      pairs += rows[shares.first].size() * columns[shares.second].size();
    }
    return pairs;
  }

  void VisitPairs(absl::FunctionRef<void(int row, int column, int64_t bytes)> visit) const {
    for (const auto& [shares, bytes] : common) {
      for (const int row : rows[shares.first]) {
        for (const int column : columns[shares.second]) visit(row, column, bytes);
      }
    }
  }
};

// Splits kinds until the members of each are in the same share, or all in none.
void Refine(const std::vector<std::vector<int>>& shares, std::vector<int64_t>& kinds,
            int64_t& next_kind) {
  for (const std::vector<int>& members : shares) {
    absl::flat_hash_map<int64_t, int64_t> renamed;
    for (const int member : members) {
      kinds[member] = renamed.try_emplace(kinds[member], next_kind++).first->second;
    }
  }
}

std::vector<int> Renumber(const std::vector<int64_t>& kinds) {
  absl::flat_hash_map<int64_t, int> numbers;
  std::vector<int> renumbered;
  renumbered.reserve(kinds.size());
  for (const int64_t kind : kinds) {
    renumbered.push_back(numbers.try_emplace(kind, numbers.size()).first->second);
  }
  return renumbered;
}

void ReplaceByKinds(std::vector<std::vector<int>>& shares, const std::vector<int>& kinds) {
  for (std::vector<int>& members : shares) {
    for (int& member : members) member = kinds[member];
    std::sort(members.begin(), members.end());
    members.erase(std::unique(members.begin(), members.end()), members.end());
  }
}

class Orderer {
 public:
  struct Result {
    std::vector<int> order;
    int64_t moved_bytes = 0;
  };

  Orderer(absl::Span<const TensorClass> classes, absl::Span<const Candidate> candidates,
          int node_count)
      : classes_(classes), candidates_(candidates), node_count_(node_count) {}

  // The best order that has a node of the same size as `start` has in each place.
  Result KeepingSizes(const std::vector<int>& start) const {
    std::vector<int> sizes;
    std::vector<std::vector<int>> runs;
    int rank = 0;
    for (const int candidate : start) {
      sizes.push_back(candidates_[candidate].device_count);
      runs.push_back(Sequence(rank, sizes.back()));
      rank += sizes.back();
    }
    std::vector<int64_t> wanted_bytes;
    const Gains gains =
        GainsOf(Affinities(start, RankGroups(std::move(runs)), wanted_bytes), sizes);
    const std::vector<int> columns = Assign(gains);

    Result result{std::vector<int>(start.size(), -1),
                  std::accumulate(wanted_bytes.begin(), wanted_bytes.end(), int64_t{0})};
    std::map<int, std::deque<int>> left_over;
    for (int row = 0; row < start.size(); ++row) {
      if (columns[row] < 0) {
        left_over[sizes[row]].push_back(start[row]);
      } else {
        result.order[columns[row]] = start[row];
        result.moved_bytes -= gains.At(row, columns[row]);
      }
    }
    for (int column = 0; column < start.size(); ++column) {
      if (result.order[column] >= 0) continue;
      result.order[column] = left_over[sizes[column]].front();
      left_over[sizes[column]].pop_front();
    }
    return result;
  }

  // Where a node's run begins depends only on the set of nodes before it, not on their order.
  std::vector<int> OverAllSubsets() const {
    const int count = candidates_.size();
    const unsigned all = (1U << count) - 1;
    std::map<std::pair<int, int>, int> run_numbers;
    std::vector<std::vector<int>> runs;
    std::vector<int> first_ranks(all + 1);
    std::vector<std::vector<int>> next_runs(all, std::vector<int>(count, -1));
    for (unsigned placed = 0; placed < all; ++placed) {
      for (int next = 0; next < count; ++next) {
        if ((placed >> next & 1) != 0) continue;
        const int begin = first_ranks[placed];
        const int size = candidates_[next].device_count;
        first_ranks[placed | 1U << next] = begin + size;
        const auto [entry, is_new] = run_numbers.try_emplace({begin, size}, runs.size());
        if (is_new) runs.push_back(Sequence(begin, size));
        next_runs[placed][next] = entry->second;
      }
    }
    std::vector<int64_t> wanted_bytes;
    const std::vector<Affinity> affinities =
        Affinities(Sequence(0, count), RankGroups(std::move(runs)), wanted_bytes);
    std::vector<std::vector<int64_t>> costs(count, wanted_bytes);
    for (const Affinity& affinity : affinities) {
      affinity.VisitPairs([&](int row, int run, int64_t bytes) { costs[row][run] -= bytes; });
    }

    // For each set of placed nodes: the least that the others cost, and which comes next.
    std::vector<std::pair<int64_t, int>> best(all + 1, {INT64_MAX, 0});
    best[all].first = 0;
    for (unsigned placed = all; placed-- > 0;) {
      for (int next = 0; next < count; ++next) {
        const int run = next_runs[placed][next];
        if (run < 0) continue;
        best[placed] =
            std::min(best[placed], {costs[next][run] + best[placed | 1U << next].first, next});
      }
    }
    std::vector<int> order;
    for (unsigned placed = 0; placed != all; placed |= 1U << order.back()) {
      order.push_back(best[placed].second);
    }
    return order;
  }

 private:
  // Rows are the places in `listed`. Also finds how much each run wants.
  std::vector<Affinity> Affinities(const std::vector<int>& listed, const RankGroups& runs,
                                   std::vector<int64_t>& wanted_bytes) const {
    std::vector<int> rows(node_count_, -1);
    for (int row = 0; row < listed.size(); ++row) rows[candidates_[listed[row]].node] = row;
    wanted_bytes.assign(runs.size(), 0);
    std::vector<Affinity> affinities;
    for (const TensorClass& tensors : classes_) {
      Affinity& affinity = affinities.emplace_back();
      for (const Share& share : tensors.held) {
        std::vector<int>& members = affinity.rows.emplace_back();
        for (const int node : share.groups) {
          if (rows[node] >= 0) members.push_back(rows[node]);
        }
      }
      Spread wanted = runs.SpreadOf(tensors.wanted);
      std::vector<int64_t> share_bytes(wanted.size());
      VisitCells(tensors.held, wanted, [&](const Box& cell, auto held_shares, auto wanted_shares) {
        const int64_t bytes = Volume(cell) * tensors.element_bytes;
        for (const int column : wanted_shares) {
          share_bytes[column] += bytes;
          for (const int row : held_shares) {
            if (!affinity.rows[row].empty()) affinity.common[{row, column}] += bytes;
          }
        }
      });
      for (size_t share = 0; share < wanted.size(); ++share) {
        for (const int run : wanted[share].groups) wanted_bytes[run] += share_bytes[share];
        affinity.columns.push_back(std::move(wanted[share].groups));
      }
    }
    return affinities;
  }

  // A node gains nothing from a run of another size, so it is never matched with one.
  static Gains GainsOf(std::vector<Affinity> affinities, const std::vector<int>& sizes) {
    // A class goes by kinds of nodes and runs if that saves more than this factor in edges.
    constexpr int64_t kWorthwhile = 4;
    Gains gains;
    std::vector<int64_t> row_kinds(sizes.begin(), sizes.end());
    std::vector<int64_t> column_kinds = row_kinds;
    int64_t next_kind = kMaxRanks + 1;
    std::vector<Affinity*> by_kind;
    for (Affinity& affinity : affinities) {
      if (affinity.CountPairs() > kWorthwhile * static_cast<int64_t>(affinity.common.size())) {
        Refine(affinity.rows, row_kinds, next_kind);
        Refine(affinity.columns, column_kinds, next_kind);
        by_kind.push_back(&affinity);
      } else {
        affinity.VisitPairs([&](int row, int column, int64_t bytes) {
          if (sizes[row] == sizes[column]) gains.of_pairs[{row, column}] += bytes;
        });
      }
    }
    gains.row_kinds = Renumber(row_kinds);
    gains.column_kinds = Renumber(column_kinds);
    std::vector<int> row_sizes(sizes.size());
    std::vector<int> column_sizes(sizes.size());
    for (size_t place = 0; place < sizes.size(); ++place) {
      row_sizes[gains.row_kinds[place]] = column_sizes[gains.column_kinds[place]] = sizes[place];
    }
    for (Affinity* affinity : by_kind) {
      ReplaceByKinds(affinity->rows, gains.row_kinds);
      ReplaceByKinds(affinity->columns, gains.column_kinds);
      affinity->VisitPairs([&](int row, int column, int64_t bytes) {
        if (row_sizes[row] == column_sizes[column]) gains.of_kinds[{row, column}] += bytes;
      });
    }
    return gains;
  }

  absl::Span<const TensorClass> classes_;
  absl::Span<const Candidate> candidates_;
  int node_count_;
};

}  // namespace

NodeOrder OrderNodes(absl::Span<const TensorClass> classes, absl::Span<const Candidate> candidates,
                     int node_count) {
  const Orderer orderer(classes, candidates, node_count);
  const std::vector<int> listed = Sequence(0, candidates.size());
  if (std::all_of(candidates.begin(), candidates.end(), [&](const Candidate& candidate) {
        return candidate.device_count == candidates[0].device_count;
      })) {
    return {orderer.KeepingSizes(listed).order, true};
  }
  if (candidates.size() <= kMaxUnequalNodes) return {orderer.OverAllSubsets(), true};

  // Runs line up with what the nodes hold if the sizes come in the order that they had before.
  std::vector<int> as_before = listed;
  std::sort(as_before.begin(), as_before.end(),
            [&](int a, int b) { return candidates[a].node < candidates[b].node; });
  Orderer::Result best = orderer.KeepingSizes(listed);
  if (as_before != listed && best.moved_bytes > 0) {
    Orderer::Result other = orderer.KeepingSizes(as_before);
    if (other.moved_bytes < best.moved_bytes) best = std::move(other);
  }
  return {std::move(best.order), best.moved_bytes == 0};
}

}  // namespace ptc
