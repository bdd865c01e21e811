// A job's spec: the rules by which its tensors are cut and placed.
#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ptc/geometry/shard.h"
#include "ptc/layout/mesh.h"

namespace ptc {

struct SpecData;

inline constexpr size_t kMaxSpecBytes = size_t{64} << 20;

// Immutable and cheap to copy. The default has no rules.
class Spec {
 public:
  Spec();
  explicit Spec(std::shared_ptr<const SpecData> data) : data_(std::move(data)) {}

  // The tensors that it lists, in order.
  const std::vector<Tensor>& tensors() const;
  // Likely mistakes, such as a rule that applies to none of `tensors`. None if that is empty.
  std::vector<std::string> Warnings(absl::Span<const Tensor> tensors) const;
  // Those that only a snapshot shows: the above if it lists no tensors, else layers that are
  // missing.
  std::vector<std::string> SnapshotWarnings(absl::Span<const Tensor> saved) const;

  const SpecData& data() const { return *data_; }

 private:
  std::shared_ptr<const SpecData> data_;
};

// Reads a spec's JSON. Empty text is the default spec. An error names the place.
absl::StatusOr<Spec> ParseSpec(absl::string_view json);

// Reads "tp=4,pp=2" as a mesh with the spec's axes.
absl::StatusOr<Mesh> ParseMesh(const Spec& spec, absl::string_view text);

// The spec's mesh for that many devices, else `current` with another dp. Otherwise the error names
// the nearest counts that work.
absl::StatusOr<Mesh> ChooseMesh(const Spec& spec, const Mesh& current, int device_count);

}  // namespace ptc
