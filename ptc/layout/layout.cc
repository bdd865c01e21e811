#include "ptc/layout/layout.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "ptc/layout/flat_layout.h"
#include "ptc/rounding.h"

namespace ptc {

bool Layout::Holds(int rank) const {
  if (owner_rank) return rank == *owner_rank;
  return std::all_of(pins.begin(), pins.end(), [rank](const Pin& pin) {
    return std::binary_search(pin.coordinates.begin(), pin.coordinates.end(),
                              pin.axes.Coordinate(rank));
  });
}

LocalArray Layout::ArrayOf(int rank) const {
  LocalArray array(window ? window->padded_shape : shape, transposed);
  for (const Cut& cut : cuts) {
    array.Cut(*cut.split, cut.dim, cut.axes.size(), cut.axes.Coordinate(rank));
  }
  return array;
}

std::optional<Box> Layout::Padding() const {
  for (const Cut& cut : cuts) {
    if (cut.split->pad == 0 || &cut != std::ranges::find(cuts, cut.dim, &Cut::dim)) continue;
    Box box = WholeBox(shape);
    box[cut.dim] = {shape[cut.dim], RoundUp(shape[cut.dim], cut.split->pad * cut.axes.size())};
    return box;
  }
  return std::nullopt;
}

Layout Layout::OfPadding(const Box& box) const {
  const Box padding = *Padding();
  Dims padded_shape;
  for (const Range& range : padding) padded_shape.push_back(range.end);
  Layout layout = *this;
  layout.window = Window{std::move(padded_shape), box};
  layout.shape = ShapeOf(box);
  return layout;
}

void Layout::AppendPieces(int rank, int tensor, std::vector<Piece>& pieces) const {
  std::vector<Piece> unclipped;
  std::vector<Piece>& found = window ? unclipped : pieces;
  if (flat != nullptr) {
    flat->AppendPieces(*this, rank, tensor, found);
  } else {
    const LocalArray array = ArrayOf(rank);
    array.AppendPieces(tensor, {0, Volume(array.Shape())}, 0, found);
  }
  for (Piece& piece : unclipped) {
    const std::optional<Box> shared = Intersect(piece.region.box, window->box);
    if (!shared) continue;
    for (size_t dim = 0; dim < shared->size(); ++dim) {
      const auto [begin, end] = (*shared)[dim];
      const int64_t origin = window->box[dim].begin;
      piece.offset += (begin - piece.region.box[dim].begin) * piece.strides[dim];
      piece.region.box[dim] = {begin - origin, end - origin};
    }
    pieces.push_back(std::move(piece));
  }
}

void Layout::AppendBoxes(int rank, std::vector<Box>& boxes) const {
  if (!Holds(rank)) return;
  std::vector<Piece> pieces;
  AppendPieces(rank, 0, pieces);
  for (Piece& piece : pieces) boxes.push_back(std::move(piece.region.box));
}

int Layout::ShardNumber(int rank) const {
  if (flat != nullptr) return rank;
  int number = 0;
  for (const Cut& cut : cuts) number = number * cut.axes.size() + cut.axes.Coordinate(rank);
  return number;
}

std::string Layout::Signature() const {
  std::string text =
      absl::StrCat(absl::StrJoin(shape, ","), transposed ? "t" : " ", owner_rank.value_or(-1));
  if (window) absl::StrAppend(&text, ToString(window->padded_shape), ToString(window->box));
  if (flat != nullptr) return absl::StrCat(text, " flat ", flat->kind(), " ", member);
  for (const Pin& pin : pins) {
    text += " pin ";
    pin.axes.AppendSignature(text);
    text += absl::StrJoin(pin.coordinates, ",");
  }
  for (const Cut& cut : cuts) {
    const Split& split = *cut.split;
    text += " cut ";
    cut.axes.AppendSignature(text);
    absl::StrAppend(&text, cut.dim, " ", absl::StrJoin(split.sections, ","), " ",
                    split.section_count, " ", split.unit, " ", split.groups, " ", split.pad,
                    split.replicate ? "r" : "");
  }
  return text;
}

}  // namespace ptc
