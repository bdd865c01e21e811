#include "ptc/geometry/overlay.h"

#include <algorithm>
#include <utility>

namespace ptc {
namespace {

// Sweeps along one dimension after another.
class Sweep {
 public:
  Sweep(size_t dimensions, absl::FunctionRef<void(const Box&, absl::Span<const int>)> visit)
      : cell_(dimensions), active_(dimensions), visit_(visit) {}

  void Run(size_t dim, std::vector<LabelledBox>& boxes) {
    if (dim == cell_.size()) {
      labels_.clear();
      for (const LabelledBox& box : boxes) labels_.push_back(box.label);
      std::sort(labels_.begin(), labels_.end());
      labels_.erase(std::unique(labels_.begin(), labels_.end()), labels_.end());
      visit_(cell_, labels_);
      return;
    }
    const auto range = [dim](const LabelledBox& box) { return (*box.box)[dim]; };
    std::sort(boxes.begin(), boxes.end(), [&](const LabelledBox& a, const LabelledBox& b) {
      return range(a).begin < range(b).begin;
    });
    std::vector<LabelledBox>& active = active_[dim];
    int64_t begin = 0;
    for (size_t next = 0; next < boxes.size() || !active.empty();) {
      if (active.empty()) begin = range(boxes[next]).begin;
      while (next < boxes.size() && range(boxes[next]).begin == begin) {
        active.push_back(boxes[next++]);
      }
      int64_t end = next < boxes.size() ? range(boxes[next]).begin : INT64_MAX;
      for (const LabelledBox& box : active) end = std::min(end, range(box).end);
      cell_[dim] = {begin, end};
      Run(dim + 1, active);
      std::erase_if(active, [&](const LabelledBox& box) { return range(box).end == end; });
      begin = end;
    }
  }

 private:
  Box cell_;
  // By dimension, the boxes around the sweep's position.
  std::vector<std::vector<LabelledBox>> active_;
  std::vector<int> labels_;
  absl::FunctionRef<void(const Box&, absl::Span<const int>)> visit_;
};

std::strong_ordering CompareExcept(const Box& a, const Box& b, size_t skipped) {
  for (size_t dim = 0; dim < a.size(); ++dim) {
    if (dim != skipped && a[dim] != b[dim]) return a[dim] <=> b[dim];
  }
  return std::strong_ordering::equal;
}

}  // namespace

void Overlay(absl::Span<const LabelledBox> boxes,
             absl::FunctionRef<void(const Box&, absl::Span<const int>)> visit) {
  std::vector<LabelledBox> filled;
  filled.reserve(boxes.size());
  for (const LabelledBox& box : boxes) {
    if (Volume(*box.box) > 0) filled.push_back(box);
  }
  if (!filled.empty()) Sweep(filled[0].box->size(), visit).Run(0, filled);
}

std::vector<Box> Coalesce(std::vector<Box> boxes) {
  std::erase_if(boxes, [](const Box& box) { return Volume(box) == 0; });
  if (boxes.size() < 2) return boxes;
  for (size_t dim = boxes[0].size(); dim-- > 0;) {
    std::sort(boxes.begin(), boxes.end(), [dim](const Box& a, const Box& b) {
      const std::strong_ordering order = CompareExcept(a, b, dim);
      return std::is_neq(order) ? std::is_lt(order) : a[dim] < b[dim];
    });
    size_t last = 0;
    for (size_t next = 1; next < boxes.size(); ++next) {
      Range& range = boxes[last][dim];
      if (boxes[next][dim].begin <= range.end &&
          std::is_eq(CompareExcept(boxes[last], boxes[next], dim))) {
        range.end = std::max(range.end, boxes[next][dim].end);
      } else if (++last != next) {
        boxes[last] = std::move(boxes[next]);
      }
    }
    boxes.resize(last + 1);
  }
  std::sort(boxes.begin(), boxes.end());
  boxes.erase(std::unique(boxes.begin(), boxes.end()), boxes.end());
  return boxes;
}

bool SameElements(absl::Span<const Box> a, absl::Span<const Box> b) {
  if (a == b) return true;
  std::vector<LabelledBox> boxes;
  for (const Box& box : a) boxes.push_back({&box, 0});
  for (const Box& box : b) boxes.push_back({&box, 1});
  bool same = true;
  Overlay(boxes, [&](const Box&, absl::Span<const int> labels) { same &= labels.size() == 2; });
  return same;
}

std::vector<Box> Uncovered(const Dims& shape, absl::Span<const Box* const> boxes) {
  const Box whole = WholeBox(shape);
  std::vector<LabelledBox> labelled = {{&whole, 0}};
  for (const Box* box : boxes) {
    if (*box == whole) return {};
    labelled.push_back({box, 1});
  }
  std::vector<Box> gaps;
  Overlay(labelled, [&](const Box& cell, absl::Span<const int> labels) {
    if (labels.size() == 1) gaps.push_back(cell);
  });
  return Coalesce(std::move(gaps));
}

}  // namespace ptc
