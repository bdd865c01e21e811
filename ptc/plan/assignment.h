// The linear assignment problem, for gains that are mostly zero or come in large blocks.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"

namespace ptc {

// A square matrix. The gain of a row and a column is that of their kinds plus that of the pair.
struct Gains {
  // None is negative, and those not listed are 0.
  using Sparse = absl::flat_hash_map<std::pair<int, int>, int64_t>;

  // Kinds are numbered from 0, and below the number of rows.
  std::vector<int> row_kinds;
  std::vector<int> column_kinds;
  Sparse of_kinds;
  Sparse of_pairs;

  int64_t At(int row, int column) const;
};

// Each row's column in a matching of the highest total gain, and among those one with the most rows
// on the diagonal. A row that would gain nothing from any column left over gets -1.
std::vector<int> Assign(const Gains& gains);

}  // namespace ptc
