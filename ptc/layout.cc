#include "ptc/layout.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "ptc/flat_layout.h"

namespace ptc {

bool Layout::Holds(int rank) const {
  if (owner_rank) return rank == *owner_rank;
  return std::all_of(pins.begin(), pins.end(), [rank](const Pin& pin) {
    return std::binary_search(pin.coordinates.begin(), pin.coordinates.end(),
                              pin.axes.Coordinate(rank));
  });
}

LocalArray Layout::ArrayOf(int rank) const {
  LocalArray array(shape, transposed);
  for (const Cut& cut : cuts) {
    array.Cut(*cut.split, cut.dim, cut.axes.size(), cut.axes.Coordinate(rank));
  }
  return array;
}

void Layout::AppendBoxes(int rank, std::vector<Box>& boxes) const {
  if (!Holds(rank)) return;
  std::vector<Piece> pieces;
  if (flat != nullptr) {
    flat->AppendPieces(member, rank, 0, pieces);
  } else {
    const LocalArray array = ArrayOf(rank);
    array.AppendPieces(0, {0, Volume(array.Shape())}, 0, pieces);
  }
  for (Piece& piece : pieces) boxes.push_back(std::move(piece.region.box));
}

int Layout::ShardNumber(int rank) const {
  if (flat != nullptr) return rank;
  int number = 0;
  for (const Cut& cut : cuts) number = number * cut.axes.size() + cut.axes.Coordinate(rank);
  return number;
}

std::string Layout::Signature() const {
  if (flat != nullptr) return absl::StrCat("flat ", flat->kind(), " ", member);
  std::string text =
      absl::StrCat(absl::StrJoin(shape, ","), transposed ? "t" : " ", owner_rank.value_or(-1));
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
