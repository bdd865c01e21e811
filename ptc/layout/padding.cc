#include "ptc/layout/padding.h"

#include <algorithm>
#include <string>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "ptc/geometry/overlay.h"
#include "ptc/layout/mesh.h"
#include "re2/re2.h"

namespace ptc {
namespace {

// The names are a stored format: "embed (padding of 50257x1024 at 50257,0)".
constexpr const char* kNameMark = " (padding of ";

// Null unless there are `count`, each a possible size.
std::optional<Dims> ParseDims(const std::string& text, char separator, size_t count) {
  Dims dims;
  for (const absl::string_view digits : absl::StrSplit(text, separator)) {
    if (!absl::SimpleAtoi(digits, &dims.emplace_back()) || dims.back() > kMaxTensorBytes)
      return std::nullopt;
  }
  return dims.size() == count ? std::optional(dims) : std::nullopt;
}

}  // namespace

std::optional<Tensor> PaddingTensor(const Tensor& tensor, const Box& box) {
  Dims origin;
  for (const Range& range : box) origin.push_back(range.begin);
  Tensor padding{absl::StrCat(tensor.name, kNameMark, absl::StrJoin(tensor.shape, "x"), " at ",
                              absl::StrJoin(origin, ","), ")"),
                 tensor.dtype, ShapeOf(box), kMaxRanks};
  if (!CheckTensorName(padding.name).ok() ||
      !CheckShape(padding.shape, ElementBytes(padding.dtype)).ok() || padding.SizeBytes() == 0) {
    return std::nullopt;
  }
  return padding;
}

bool IsPadding(const Tensor& tensor) { return tensor.owner_rank == kMaxRanks; }

std::optional<Padded> PaddedBy(const Tensor& padding) {
  static const LazyRE2 name_pattern = {R"((.+) \(padding of ([\dx]+) at ([\d,]+)\))", RE2::Latin1};
  std::string name;
  std::string shape_text;
  std::string origin_text;
  if (!IsPadding(padding) ||
      !RE2::FullMatch(padding.name, *name_pattern, &name, &shape_text, &origin_text)) {
    return std::nullopt;
  }
  const std::optional<Dims> shape = ParseDims(shape_text, 'x', padding.shape.size());
  const std::optional<Dims> origin = ParseDims(origin_text, ',', padding.shape.size());
  if (!shape || !origin || !CheckShape(*shape, ElementBytes(padding.dtype)).ok())
    return std::nullopt;
  Padded padded{{name, padding.dtype, *shape}};
  for (size_t dim = 0; dim < origin->size(); ++dim) {
    padded.box.push_back({(*origin)[dim], (*origin)[dim] + padding.shape[dim]});
  }
  return padded;
}

std::vector<Box> PaddingToSave(const Layout& layout, int rank, int rank_count) {
  const std::optional<Box> whole = layout.Padding();
  if (!whole) return {};
  const Layout padding = layout.OfPadding(*whole);
  std::vector<Box> own;
  padding.AppendBoxes(rank, own);
  if (own.empty()) return {};

  // Every rank works out the same cells.
  std::vector<Box> boxes;
  absl::flat_hash_set<int> seen;
  for (int other = 0; other < rank_count; ++other) {
    if (padding.Holds(other) && seen.insert(padding.ShardNumber(other)).second)
      padding.AppendBoxes(other, boxes);
  }
  std::vector<LabelledBox> labelled;
  labelled.reserve(boxes.size());
  for (const Box& box : boxes) labelled.push_back({&box, static_cast<int>(labelled.size())});
  std::vector<Box> cells;
  Overlay(labelled, [&](const Box& cell, absl::Span<const int>) {
    if (std::ranges::none_of(own, [&](const Box& box) { return Intersect(box, cell).has_value(); }))
      return;
    Box& moved = cells.emplace_back(cell);
    for (size_t dim = 0; dim < cell.size(); ++dim) {
      moved[dim].begin += (*whole)[dim].begin;
      moved[dim].end += (*whole)[dim].begin;
    }
  });
  return cells;
}

void AppendSavedPadding(const std::vector<Tensor>& saved, const Tensor& tensor,
                        const Layout& layout, int rank, std::vector<Piece>& pieces) {
  if (!layout.Padding()) return;
  const std::string prefix = tensor.name + kNameMark;
  for (auto next = std::ranges::lower_bound(saved, prefix, {}, &Tensor::name);
       next != saved.end() && next->name.starts_with(prefix); ++next) {
    const std::optional<Padded> padded = PaddedBy(*next);
    if (!padded || padded->tensor != tensor) continue;
    layout.OfPadding(padded->box)
        .AppendPieces(rank, static_cast<int>(next - saved.begin()), pieces);
  }
}

}  // namespace ptc
