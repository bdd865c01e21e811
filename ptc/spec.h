// A job's spec: the rules by which its tensors are cut and placed.
#pragma once

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "ptc/mesh.h"

namespace ptc {

// Immutable and cheap to copy. The default has no rules.
struct Spec {};

// Reads a spec's JSON. Empty text is the default spec. An error names the place.
absl::StatusOr<Spec> ParseSpec(absl::string_view json);

// Reads "tp=4,pp=2" as a mesh with the spec's axes.
absl::StatusOr<Mesh> ParseMesh(const Spec& spec, absl::string_view text);

// The spec's mesh for that many devices, else `current` with another dp. Otherwise the error names
// the nearest counts that work.
absl::StatusOr<Mesh> ChooseMesh(const Spec& spec, const Mesh& current, int device_count);

}  // namespace ptc
