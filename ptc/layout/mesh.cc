#include "ptc/layout/mesh.h"

#include <utility>

#include "absl/strings/str_cat.h"

namespace ptc {

Mesh::Mesh(std::vector<Axis> axes) : axes_(std::move(axes)) {}

int Mesh::size() const {
  int ranks = 1;
  for (const Axis& axis : axes_) ranks *= axis.size;
  return ranks;
}

int Mesh::AxisSize(absl::string_view axis) const {
  for (const Axis& candidate : axes_) {
    if (candidate.name == axis) return candidate.size;
  }
  return 1;
}

int Mesh::Coordinate(int rank, absl::string_view axis) const {
  for (size_t index = axes_.size(); index-- > 0;) {
    if (axes_[index].name == axis) return rank % axes_[index].size;
    rank /= axes_[index].size;
  }
  return 0;
}

int Mesh::DataSize() const {
  int shares = 1;
  for (const Axis& axis : axes_) shares *= axis.data ? axis.size : 1;
  return shares;
}

int Mesh::DataRank(int rank) const {
  int share = 0;
  for (const Axis& axis : axes_) {
    if (axis.data) share = share * axis.size + Coordinate(rank, axis.name);
  }
  return share;
}

std::string Mesh::ToString() const {
  std::string text;
  for (const Axis& axis : axes_) {
    if (axis.size > 1) absl::StrAppend(&text, text.empty() ? "" : ",", axis.name, "=", axis.size);
  }
  return text.empty() ? "dp=1" : text;
}

}  // namespace ptc
