// Ranks' coordinates, on the mesh and on the spec's expert grid.
#pragma once

#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ptc/layout/mesh.h"

namespace ptc {

struct SpecData;

// One axis, or several that are counted through as one.
class AxisGroup {
 public:
  int size() const { return size_; }
  int Coordinate(int rank) const;
  // Equal for exactly those ranks that differ only along these axes.
  int Remainder(int rank) const;
  // Equal for groups of one grid that give equal coordinates.
  void AppendSignature(std::string& out) const;

 private:
  friend class RankGrid;
  struct Digit {
    int stride = 1;
    int size = 1;
  };

  // The rank's number if the pipeline axis were the slowest. Both grids divide these numbers.
  int StageMajor(int rank) const;

  absl::InlinedVector<Digit, 2> digits_;
  int size_ = 1;
  // The pipeline axis among the ranks; size 1 where it is the slowest anyway.
  Digit stage_;
  int stage_ranks_ = 1;
};

class RankGrid {
 public:
  // Fails if the expert grid does not divide a stage's ranks.
  static absl::StatusOr<RankGrid> Create(const SpecData& spec, const Mesh& mesh);
  // Every axis has size 1.
  static RankGrid OfOneRank(const SpecData& spec);

  // An unknown axis has size 1.
  AxisGroup Group(absl::Span<const std::string> names) const;
  bool OnExpertGrid(const std::string& name) const;
  // Fails unless the ranks take every combination of coordinates on these axes.
  absl::Status CheckIndependent(absl::Span<const std::string* const> names) const;

 private:
  struct Axis {
    std::string name;
    AxisGroup::Digit digit;
    bool expert = false;
  };

  std::vector<Axis> axes_;
  AxisGroup no_axes_;
};

}  // namespace ptc
