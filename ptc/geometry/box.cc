#include "ptc/geometry/box.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace ptc {

Box WholeBox(const Dims& shape) {
  Box box;
  for (const int64_t size : shape) box.push_back({0, size});
  return box;
}

Dims ShapeOf(const Box& box) {
  Dims shape;
  for (const Range& range : box) shape.push_back(range.size());
  return shape;
}

int64_t Volume(const Box& box) {
  int64_t volume = 1;
  for (const Range& range : box) volume *= range.size();
  return volume;
}

int64_t Volume(const Dims& shape) {
  int64_t volume = 1;
  for (const int64_t size : shape) volume *= size;
  return volume;
}

absl::Status CheckShape(const Dims& shape, int element_bytes) {
  if (shape.size() > kMaxDimensions) {
    return absl::InvalidArgumentError(absl::StrCat("shape [...] has ", shape.size(),
                                                   " dimensions; the limit is ", kMaxDimensions));
  }
  int64_t bytes = element_bytes;
  for (const int64_t size : shape) {
    if (size < 0) {
      return absl::InvalidArgumentError(
          absl::StrCat("shape ", ToString(shape), " has a negative size"));
    }
    // Even an empty tensor has strides.
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes) ||
        bytes > kMaxTensorBytes) {
      return absl::InvalidArgumentError(absl::StrCat("shape ", ToString(shape),
                                                     " is too large; the limit is ",
                                                     kMaxTensorBytes >> 40, " TiB"));
    }
  }
  return absl::OkStatus();
}

Dims RowMajorStrides(const Dims& shape, int64_t element_size) {
  Dims strides(shape.size());
  for (size_t dim = shape.size(); dim-- > 0;) {
    strides[dim] = element_size;
    element_size *= shape[dim];
  }
  return strides;
}

std::optional<Box> Intersect(const Box& a, const Box& b) {
  Box common;
  for (size_t dim = 0; dim < a.size(); ++dim) {
    const Range range{std::max(a[dim].begin, b[dim].begin), std::min(a[dim].end, b[dim].end)};
    if (range.size() <= 0) return std::nullopt;
    common.push_back(range);
  }
  return common;
}

std::vector<Box> Subtract(const Box& box, absl::Span<const Box> holes) {
  if (Volume(box) == 0) return {};
  std::vector<Box> rest = {box};
  std::vector<Box> next;
  for (const Box& hole : holes) {
    next.clear();
    for (Box& part : rest) {
      const std::optional<Box> common = Intersect(part, hole);
      if (!common) {
        next.push_back(std::move(part));
        continue;
      }
      // Outer dimensions go first, which leaves the longest contiguous runs.
      for (size_t dim = 0; dim < part.size(); ++dim) {
        const Range kept = (*common)[dim];
        for (const Range side :
             {Range{part[dim].begin, kept.begin}, Range{kept.end, part[dim].end}}) {
          if (side.size() > 0) next.emplace_back(part)[dim] = side;
        }
        part[dim] = kept;
      }
    }
    rest.swap(next);
    if (rest.empty()) break;
  }
  return rest;
}

std::vector<Box> Slice(const Box& box, int64_t max_elements) {
  int64_t inner = Volume(box);
  if (inner == 0) return {};
  std::vector<Box> slices = {box};
  for (size_t dim = 0; dim < box.size() && inner > max_elements; ++dim) {
    inner /= box[dim].size();
    const int64_t step = std::max<int64_t>(1, max_elements / inner);
    std::vector<Box> finer;
    for (const Box& slice : slices) {
      for (int64_t begin = box[dim].begin; begin < box[dim].end; begin += step) {
        finer.emplace_back(slice)[dim] = {begin, std::min(begin + step, box[dim].end)};
      }
    }
    slices = std::move(finer);
  }
  return slices;
}

std::string ToString(const Box& box) {
  const auto format = [](std::string* out, const Range& range) {
    absl::StrAppend(out, range.begin, ":", range.end);
  };
  return absl::StrCat("[", absl::StrJoin(box, ", ", format), "]");
}

std::string ToString(const Dims& shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

}  // namespace ptc
