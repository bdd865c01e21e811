#include "ptc/layout/local_array.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_format.h"
#include "ptc/rounding.h"

namespace ptc {
namespace {

// So far below 0 that padding never joins a range of real indices.
constexpr int64_t kPaddingBegin = INT64_MIN / 2;

Dims SectionsOf(const Split& split, int64_t extent) {
  if (split.sections.empty()) return Dims(split.section_count, extent / split.section_count);
  return {split.sections.begin(), split.sections.end()};
}

Range Share(const Split& split, int64_t extent, int size, int coordinate) {
  const int64_t units = CeilDiv(extent, split.unit);
  const bool shared = split.replicate && units < size;
  const int64_t count = shared ? 1 : CeilDiv(units, size);
  const int64_t first = shared ? coordinate * units / size : std::min(coordinate * count, units);
  return {first * split.unit, std::min((first + count) * split.unit, extent)};
}

template <typename List>
void SwapLastTwo(List& list) {
  std::swap(list[list.size() - 1], list[list.size() - 2]);
}

// Visits the boxes that make up `elements` of the array that `box` spans from `dim` on.
void VisitBoxes(const Dims& strides, size_t dim, Range elements, Box& box,
                absl::FunctionRef<void(const Box&)> visit) {
  if (dim == box.size()) return visit(box);
  const int64_t stride = strides[dim];
  const Range whole = box[dim];
  while (elements.size() > 0) {
    const int64_t row = elements.begin / stride;
    const int64_t row_begin = row * stride;
    if (elements.begin == row_begin && elements.size() >= stride) {
      box[dim] = {row, elements.end / stride};
      visit(box);
    } else {
      box[dim] = {row, row + 1};
      VisitBoxes(strides, dim + 1,
                 {elements.begin - row_begin, std::min(elements.end - row_begin, stride)}, box,
                 visit);
    }
    elements.begin = box[dim].end * stride;
  }
  box[dim] = whole;
}

}  // namespace

absl::Status CheckSplitFits(const Split& split, int64_t extent) {
  const Dims sections = SectionsOf(split, extent);
  const int64_t sum = std::accumulate(sections.begin(), sections.end(), int64_t{0});
  if (sum != extent) {
    return absl::InvalidArgumentError(
        split.sections.empty()
            ? absl::StrFormat("dim %d has size %d, which is not %d equal sections", split.dim,
                              extent, split.section_count)
            : absl::StrFormat("the sections add up to %d, but dim %d has size %d", sum, split.dim,
                              extent));
  }
  if (split.pad > 0) return absl::OkStatus();
  for (const int64_t section : sections) {
    for (const auto& [key, divisor] : {std::pair{"unit", split.unit}, {"groups", split.groups}}) {
      if (divisor > 0 && section % divisor != 0) {
        return absl::InvalidArgumentError(absl::StrFormat(
            "%s is %d, which does not divide %d on dim %d", key, divisor, section, split.dim));
      }
    }
  }
  return absl::OkStatus();
}

LocalArray::LocalArray(const Dims& shape, bool transposed)
    : transposed_(transposed && shape.size() >= 2) {
  for (const int64_t size : shape) dims_.push_back({Range{0, size}});
}

void LocalArray::AppendWindow(const Ranges& from, Range window, Ranges& to) {
  int64_t position = 0;
  for (const Range& range : from) {
    const Range kept{range.begin + std::max<int64_t>(window.begin - position, 0),
                     range.begin + std::min(window.end - position, range.size())};
    position += range.size();
    if (kept.size() <= 0) continue;
    if (!to.empty() && to.back().end == kept.begin) {
      to.back().end = kept.end;
    } else {
      to.push_back(kept);
    }
  }
}

void LocalArray::Cut(const Split& split, int dim, int size, int coordinate) {
  Ranges& ranges = dims_[dim];
  int64_t extent = Extent(dim);
  if (split.pad > 0) {
    const int64_t padded = RoundUp(extent, split.pad * size);
    ranges.push_back({kPaddingBegin, kPaddingBegin + padded - extent});
    extent = padded;
  }
  Dims sections = SectionsOf(split, extent);
  if (split.groups > 0) {
    Ranges interleaved;
    for (int64_t group = 0; group < split.groups; ++group) {
      int64_t begin = 0;
      for (const int64_t section : sections) {
        const int64_t part = section / split.groups;
        AppendWindow(ranges, {begin + group * part, begin + (group + 1) * part}, interleaved);
        begin += section;
      }
    }
    ranges = std::move(interleaved);
    sections = {extent};
  }
  Ranges kept;
  int64_t begin = 0;
  for (const int64_t section : sections) {
    const Range share = Share(split, section, size, coordinate);
    AppendWindow(ranges, {begin + share.begin, begin + share.end}, kept);
    begin += section;
  }
  ranges = std::move(kept);
}

int64_t LocalArray::Extent(int dim) const {
  int64_t extent = 0;
  for (const Range& range : dims_[dim]) extent += range.size();
  return extent;
}

Dims LocalArray::Shape() const {
  Dims shape;
  for (int dim = 0; dim < dims_.size(); ++dim) shape.push_back(Extent(dim));
  if (transposed_) SwapLastTwo(shape);
  return shape;
}

void LocalArray::AppendPieces(int tensor, Range elements, int64_t offset,
                              std::vector<Piece>& pieces) const {
  if (elements.size() <= 0) return;
  const Dims shape = Shape();
  const Dims strides = RowMajorStrides(shape);
  Piece piece{{tensor, Box(shape.size())}, offset - elements.begin, strides};
  if (transposed_) SwapLastTwo(piece.strides);
  Box whole = WholeBox(shape);
  VisitBoxes(strides, 0, elements, whole, [&](Box local) {
    if (transposed_) SwapLastTwo(local);
    AppendPiecesOfBox(local, 0, piece, pieces);
  });
}

void LocalArray::AppendPiecesOfBox(const Box& local, size_t dim, Piece& piece,
                                   std::vector<Piece>& pieces) const {
  if (dim == local.size()) return pieces.push_back(piece);
  const int64_t offset = piece.offset;
  int64_t position = 0;
  for (const Range& range : dims_[dim]) {
    const int64_t begin = std::max(local[dim].begin, position);
    const int64_t end = std::min(local[dim].end, position + range.size());
    if (begin < end && range.begin >= 0) {
      piece.region.box[dim] = {range.begin + begin - position, range.begin + end - position};
      piece.offset = offset + begin * piece.strides[dim];
      AppendPiecesOfBox(local, dim + 1, piece, pieces);
    }
    position += range.size();
  }
  piece.offset = offset;
}

}  // namespace ptc
