// Applies a spec to a mesh.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "ptc/geometry/shard.h"
#include "ptc/layout/flat_layout.h"
#include "ptc/layout/layout.h"
#include "ptc/layout/learned_layout.h"
#include "ptc/layout/mesh.h"
#include "ptc/layout/rank_grid.h"
#include "ptc/layout/spec.h"

namespace ptc {

// The layouts of all tensors on one mesh. Not thread-safe.
class Layouts {
 public:
  static absl::StatusOr<Layouts> Create(const Spec& spec, const Mesh& mesh);
  // Whatever the expert grid asks for.
  static Layouts OnOneRank(const Spec& spec);

  const SpecData& spec() const { return spec_.data(); }
  const Mesh& mesh() const { return mesh_; }

  // What the spec says, changed by what `learned` knows. Fails, naming the tensor and the place in
  // the spec, if the rule does not fit the tensor.
  absl::StatusOr<Layout> Of(const Tensor& tensor, const LearnedLayout& learned = {});
  // The same, but null if the ranks may well choose another layout. Padding is where the
  // arrays of its tensor have it.
  absl::StatusOr<std::optional<Layout>> Predict(const Tensor& tensor, const LearnedLayout& learned);
  // The layout of the spec's flat buffer with this index.
  absl::StatusOr<const FlatLayout*> Flat(int buffer);

  // The global shape of a bare array, unless its rule cuts or pads it.
  std::optional<Dims> GlobalShape(const std::string& name, const Dims& local_shape) const;

 private:
  using AxisNames = absl::InlinedVector<const std::string*, 8>;

  Layouts(Spec spec, Mesh mesh, RankGrid grid);

  // As Of, but leaves flat buffers aside. `axes` are those that will cut the result further.
  absl::StatusOr<Layout> ByRule(const Tensor& tensor, const LearnedLayout& learned,
                                AxisNames axes) const;
  absl::Status AddPins(const Tensor& tensor, const Rule* rule, const LearnedLayout& learned,
                       Layout& layout, AxisNames& axes) const;
  absl::Status AddNumberedPin(const char* key, const Numbering& numbering, const Tensor& tensor,
                              Layout& layout, AxisNames& axes) const;
  bool Overrides(const LearnedLayout& learned, const Split& split) const;

  Spec spec_;
  Mesh mesh_;
  RankGrid grid_;
  AxisGroup stages_;
  std::vector<std::unique_ptr<FlatLayout>> flat_;
  absl::flat_hash_map<std::string, int> flat_kinds_;
};

}  // namespace ptc
