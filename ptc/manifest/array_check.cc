#include "ptc/manifest/array_check.h"

#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_format.h"
#include "ptc/geometry/overlay.h"
#include "ptc/status.h"

namespace ptc {
namespace {

constexpr size_t kMaxArrays = 1 << 20;
constexpr size_t kMaxBoxes = 1 << 16;
constexpr int64_t kMaxTotalBytes = int64_t{1} << 56;

// Checks the boxes' places in the array or in the tensor, as `offset` and `bounds` say.
absl::Status CheckPlaces(absl::Span<const Array::PlacedBox> boxes, Dims Array::PlacedBox::* offset,
                         const Dims& bounds, const char* where) {
  std::vector<Box> placed;
  for (const Array::PlacedBox& box : boxes) {
    const Dims& begin = box.*offset;
    bool inside = begin.size() == bounds.size() && box.shape.size() == bounds.size();
    bool empty = false;
    for (size_t dim = 0; inside && dim < bounds.size(); ++dim) {
      inside = begin[dim] >= 0 && box.shape[dim] >= 0 && box.shape[dim] <= bounds[dim];
      empty |= box.shape[dim] == 0;
    }
    // Frameworks put empty boxes at or past the end.
    for (size_t dim = 0; inside && !empty && dim < bounds.size(); ++dim) {
      inside = begin[dim] <= bounds[dim] - box.shape[dim];
    }
    if (!inside) {
      return absl::InvalidArgumentError(
          absl::StrFormat("a box of shape %s at %s does not lie within the %s, of shape %s",
                          ToString(box.shape), ToString(begin), where, ToString(bounds)));
    }
    if (!empty && boxes.size() > 1) placed.push_back(BoxAt(begin, box.shape));
  }
  std::vector<LabelledBox> labelled;
  labelled.reserve(placed.size());
  for (int index = 0; index < placed.size(); ++index) labelled.push_back({&placed[index], index});
  absl::Status status;
  Overlay(labelled, [&](const Box&, absl::Span<const int> labels) {
    if (labels.size() < 2 || !status.ok()) return;
    status = absl::InvalidArgumentError(absl::StrFormat("the boxes %s and %s overlap in the %s",
                                                        ToString(placed[labels[0]]),
                                                        ToString(placed[labels[1]]), where));
  });
  return status;
}

absl::Status CheckArray(const Array& array) {
  PTC_RETURN_IF_ERROR(CheckShape(array.shape, ElementBytes(array.dtype)));
  const bool stated = array.kind == Array::Kind::kStated;
  if (array.opaque && (stated || array.dtype != DType::kU8)) {
    return absl::InvalidArgumentError("a serialised value must be U8, and cannot state boxes");
  }
  if (!stated) return absl::OkStatus();
  PTC_RETURN_IF_ERROR(
      WithContext(CheckShape(array.global_shape, ElementBytes(array.dtype)), "its tensor"));
  if (array.boxes.size() > kMaxBoxes) {
    return absl::InvalidArgumentError(
        absl::StrFormat("has %d boxes; the limit is %d", array.boxes.size(), kMaxBoxes));
  }
  PTC_RETURN_IF_ERROR(
      CheckPlaces(array.boxes, &Array::PlacedBox::global_offset, array.global_shape, "tensor"));
  return CheckPlaces(array.boxes, &Array::PlacedBox::local_offset, array.shape, "array");
}

}  // namespace

absl::Status CheckArrays(absl::Span<const Array> arrays) {
  if (arrays.size() > kMaxArrays) {
    return absl::InvalidArgumentError(
        absl::StrFormat("there are %d arrays; the limit is %d", arrays.size(), kMaxArrays));
  }
  // Whether the first array of each name states its boxes. Only such arrays may share a name.
  absl::flat_hash_map<absl::string_view, bool> names;
  names.reserve(arrays.size());
  int64_t total_bytes = 0;
  for (const Array& array : arrays) {
    PTC_RETURN_IF_ERROR(CheckTensorName(array.name));
    absl::Status status = CheckArray(array);
    if (status.ok()) {
      const bool stated = array.kind == Array::Kind::kStated;
      total_bytes += (Volume(array.shape) + (stated ? Volume(array.global_shape) : 0)) *
                     ElementBytes(array.dtype);
      const auto [first, is_new] = names.try_emplace(array.name, stated);
      if (!is_new && !(stated && first->second)) {
        status = absl::InvalidArgumentError("the name is given twice");
      } else if (total_bytes > kMaxTotalBytes) {
        status = absl::InvalidArgumentError(
            absl::StrCat("it takes the state beyond ", kMaxTotalBytes >> 50, " PiB"));
      }
    }
    if (!status.ok()) return WithContext(status, absl::StrCat("array '", array.name, "'"));
  }
  return absl::OkStatus();
}

Box BoxAt(const Dims& offset, const Dims& shape) {
  Box box;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    box.push_back({offset[dim], offset[dim] + shape[dim]});
  }
  return box;
}

}  // namespace ptc
