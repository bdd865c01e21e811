#include "ptc/layout/rank_grid.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "ptc/layout/spec_data.h"

namespace ptc {

int AxisGroup::StageMajor(int rank) const {
  if (stage_.size == 1) return rank;
  const int above = rank / stage_.stride;
  return above % stage_.size * stage_ranks_ + above / stage_.size * stage_.stride +
         rank % stage_.stride;
}

int AxisGroup::Coordinate(int rank) const {
  const int number = StageMajor(rank);
  int coordinate = 0;
  for (const Digit& digit : digits_) {
    coordinate = coordinate * digit.size + number / digit.stride % digit.size;
  }
  return coordinate;
}

int AxisGroup::Remainder(int rank) const {
  int number = StageMajor(rank);
  for (const Digit& digit : digits_) number -= number / digit.stride % digit.size * digit.stride;
  return number;
}

void AxisGroup::AppendSignature(std::string& out) const {
  for (const Digit& digit : digits_) absl::StrAppend(&out, digit.stride, "x", digit.size, ",");
}

absl::StatusOr<RankGrid> RankGrid::Create(const SpecData& spec, const Mesh& mesh) {
  RankGrid grid;
  const int stages = mesh.AxisSize(kPipelineAxis);
  const int stage_ranks = mesh.size() / stages;
  grid.no_axes_.stage_ranks_ = stage_ranks;
  int stride = 1;
  for (size_t index = mesh.axes().size(); index-- > 0;) {
    const Mesh::Axis& axis = mesh.axes()[index];
    if (axis.name == kPipelineAxis) {
      if (stride != stage_ranks) grid.no_axes_.stage_ = {stride, stages};
      grid.axes_.push_back({axis.name, {stage_ranks, stages}});
    } else {
      grid.axes_.push_back({axis.name, {stride, axis.size}});
      stride *= axis.size;
    }
  }
  if (spec.expert_grid.empty()) return grid;

  const auto times = [](int64_t a, int64_t b) { return std::min<int64_t>(a * b, INT32_MAX); };
  std::vector<int64_t> sizes;
  int64_t product = 1;
  bool has_rest = false;
  for (const GridAxis& axis : spec.expert_grid) {
    int64_t& size = sizes.emplace_back(axis.factor);
    for (const std::string& name : axis.size_of) size = times(size, mesh.AxisSize(name));
    product = times(product, size);
    has_rest |= axis.rest;
  }
  if (has_rest ? stage_ranks % product != 0 : stage_ranks != product) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "mesh %s has %d ranks in a pipeline stage, but the spec's expert_grid needs %s%d",
        mesh.ToString(), stage_ranks, has_rest ? "a multiple of " : "", product));
  }
  stride = 1;
  for (size_t index = sizes.size(); index-- > 0;) {
    const GridAxis& axis = spec.expert_grid[index];
    const int size = axis.rest ? stage_ranks / product : sizes[index];
    grid.axes_.push_back({axis.name, {stride, size}, true});
    stride *= size;
  }
  return grid;
}

RankGrid RankGrid::OfOneRank(const SpecData& spec) {
  RankGrid grid;
  for (const GridAxis& axis : spec.expert_grid) grid.axes_.push_back({axis.name, {}, true});
  return grid;
}

AxisGroup RankGrid::Group(absl::Span<const std::string> names) const {
  AxisGroup group = no_axes_;
  for (const std::string& name : names) {
    for (const Axis& axis : axes_) {
      if (axis.digit.size == 1 || axis.name != name) continue;
      group.digits_.push_back(axis.digit);
      group.size_ *= axis.digit.size;
    }
  }
  return group;
}

bool RankGrid::OnExpertGrid(const std::string& name) const {
  return std::any_of(axes_.begin(), axes_.end(),
                     [&](const Axis& axis) { return axis.expert && axis.name == name; });
}

absl::Status RankGrid::CheckIndependent(absl::Span<const std::string* const> names) const {
  for (size_t second = 1; second < names.size(); ++second) {
    for (size_t first = 0; first < second; ++first) {
      const std::string& a = *names[first];
      const std::string& b = *names[second];
      if (a == b) {
        return absl::InvalidArgumentError(absl::StrCat(
            "axis ", a, " places or cuts it twice, so no rank would hold some of its parts"));
      }
      if (a != kPipelineAxis && b != kPipelineAxis && OnExpertGrid(a) != OnExpertGrid(b)) {
        return absl::InvalidArgumentError(absl::StrCat(
            "axes ", a, " and ", b, " both apply to it, but only one is of the expert_grid"));
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace ptc
