#pragma once

#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace ptc {

// The most ranks of a mesh, and devices of a list.
inline constexpr int kMaxRanks = 1 << 20;

// Named axes with sizes. Ranks count through them, the last axis fastest.
class Mesh {
 public:
  struct Axis {
    std::string name;
    int size = 1;
    // Whether ranks along it read different samples.
    bool data = false;

    friend bool operator==(const Axis&, const Axis&) = default;
  };

  // Users' text goes through ParseMesh in spec.h, which checks it.
  explicit Mesh(std::vector<Axis> axes = {});

  // Every axis that the spec allows, those of size 1 too.
  const std::vector<Axis>& axes() const { return axes_; }
  // The number of ranks.
  int size() const;
  // 1 and 0 for an axis that the mesh lacks.
  int AxisSize(absl::string_view axis) const;
  int Coordinate(int rank, absl::string_view axis) const;

  // How many different shares of a batch there are, and which one `rank` reads.
  int DataSize() const;
  int DataRank(int rank) const;

  // The axes above size 1, as in "dp=4,tp=2"; "dp=1" if there are none. ParseMesh reads it.
  std::string ToString() const;

  friend bool operator==(const Mesh&, const Mesh&) = default;

 private:
  std::vector<Axis> axes_;
};

}  // namespace ptc
