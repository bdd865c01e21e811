// Tensors, and the shards in which a rank holds them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "ptc/dtype.h"
#include "ptc/geometry/box.h"

namespace ptc {

struct Tensor {
  std::string name;
  DType dtype = DType::kU8;
  Dims shape;
  // Set for a per-rank value: each rank's is a tensor of its own, under the same name.
  std::optional<int> owner_rank;
  // A serialised value, which no rule splits.
  bool opaque = false;

  // Tells a tensor from all others of its snapshot.
  std::string Key() const;
  int64_t SizeBytes() const;
  friend bool operator==(const Tensor&, const Tensor&) = default;
};

// Fails unless `name` has 1 to 1024 bytes and no control character.
absl::Status CheckTensorName(absl::string_view name);

// A box of a tensor.
struct Region {
  // An index into the list of tensors that goes with it.
  int tensor = 0;
  Box box;

  friend bool operator==(const Region&, const Region&) = default;
};

// A region that is not empty, and its place in a shard's array, in elements.
struct Piece {
  Region region;
  int64_t offset = 0;
  Dims strides;

  friend bool operator==(const Piece&, const Piece&) = default;
};

// One contiguous array of a rank. Its pieces have its dtype and do not overlap in the array; a
// flat buffer has pieces of several tensors. Elements in no piece are padding.
struct Shard {
  std::string name;
  DType dtype = DType::kU8;
  Dims shape;
  std::vector<Piece> pieces;

  int64_t SizeBytes() const;
  friend bool operator==(const Shard&, const Shard&) = default;
};

}  // namespace ptc
