// Boxes: half-open ranges, one per dimension, in a tensor's global coordinates.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/types/span.h"

namespace ptc {

// A shape, strides or coordinates.
using Dims = absl::InlinedVector<int64_t, 4>;

struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  friend auto operator<=>(const Range&, const Range&) = default;
  template <typename H>
  friend H AbslHashValue(H hash, const Range& range) {
    return H::combine(std::move(hash), range.begin, range.end);
  }
};

// A box of no dimensions holds one element. Boxes that meet in a call have equal dimensions.
using Box = absl::InlinedVector<Range, 4>;

Box WholeBox(const Dims& shape);
Dims ShapeOf(const Box& box);
// In elements. The caller has checked the tensor's size for overflow.
int64_t Volume(const Box& box);
int64_t Volume(const Dims& shape);

// Tensors have at most this many dimensions and bytes, so that sums over a job do not overflow.
inline constexpr int kMaxDimensions = 16;
inline constexpr int64_t kMaxTensorBytes = int64_t{1} << 46;

// Fails unless `shape` has no negative size and is within the limits above. The message begins
// "shape [...]".
absl::Status CheckShape(const Dims& shape, int element_bytes);

// The strides of a contiguous array, in units of which an element has `element_size`.
Dims RowMajorStrides(const Dims& shape, int64_t element_size = 1);

// Null if they share no element.
std::optional<Box> Intersect(const Box& a, const Box& b);

// The elements of `box` that are in none of `holes`, as disjoint boxes.
std::vector<Box> Subtract(const Box& box, absl::Span<const Box> holes);

// Cuts `box` into boxes of at most `max_elements` (at least 1) which, each packed row-major and
// joined in order, are `box` packed row-major.
std::vector<Box> Slice(const Box& box, int64_t max_elements);

// "[0:4, 8:16]" and "[4, 8]".
std::string ToString(const Box& box);
std::string ToString(const Dims& shape);

}  // namespace ptc
