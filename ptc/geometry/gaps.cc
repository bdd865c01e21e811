#include "ptc/geometry/gaps.h"

#include "absl/strings/str_cat.h"

namespace ptc {
namespace {

constexpr int64_t kShownTensors = 5;
constexpr size_t kShownBoxes = 3;

}  // namespace

void Gaps::Add(const Tensor& tensor, absl::Span<const Box> boxes) {
  if (boxes.empty() || ++tensor_count_ > kShownTensors) return;
  absl::StrAppend(&text_, text_.empty() ? "'" : "; '", tensor.name, "'");
  if (tensor.owner_rank) absl::StrAppend(&text_, " of rank ", *tensor.owner_rank);
  for (size_t index = 0; index < boxes.size() && index < kShownBoxes; ++index) {
    absl::StrAppend(&text_, index == 0 ? " " : ", ", ptc::ToString(boxes[index]));
  }
  if (boxes.size() > kShownBoxes) {
    absl::StrAppend(&text_, " and ", boxes.size() - kShownBoxes, " more");
  }
}

std::string Gaps::ToString() const {
  const int64_t others = tensor_count_ - kShownTensors;
  if (others <= 0) return text_;
  return absl::StrCat(text_, "; and parts of ", others, " more tensor", others == 1 ? "" : "s");
}

}  // namespace ptc
