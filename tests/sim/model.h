// The simulated job's state: a few numbers, each of which tells which save it is from.
#pragma once

#include <bitset>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "daemon/base/snapshot_id.h"

namespace ptc::sim {

inline constexpr char kJob[] = "job";
// "rows" is cut along tp, and "bias" is replicated.
inline constexpr char kSpec[] = R"({
  "rules": [{"match": "rows", "split": [{"axis": "tp", "dim": 0}]}],
  "tensors": [{"name": "rows", "dtype": "I64", "shape": [12]},
              {"name": "bias", "dtype": "I64", "shape": [2]}]})";
inline constexpr int kRows = 12;
inline constexpr int kBiases = 2;

// By number: first the rows, and then the biases.
using Elements = std::bitset<kRows + kBiases>;
// What one machine has of each snapshot.
using Holdings = std::map<SnapshotId, Elements>;

// What an element holds.
struct Value {
  int32_t step = 0;
  int16_t generation = 0;
  int8_t element = 0;
  // 0, but one more than the rank for a bias in a step that is saved with unequal replicas.
  int8_t replica = 0;

  SnapshotId snapshot() const { return {generation, step}; }
};
static_assert(sizeof(Value) == sizeof(int64_t));

// The elements of one of a rank's arrays.
struct LocalArray {
  std::string name;
  int first = 0;
  int count = 0;
};

// `tp` divides kRows.
inline std::vector<LocalArray> ArraysOf(int tp, int tp_index) {
  return {{"rows", tp_index * kRows / tp, kRows / tp}, {"bias", kRows, kBiases}};
}

}  // namespace ptc::sim
