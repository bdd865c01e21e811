// What ranks' shards have shown of how a tensor is laid out, beyond what the spec says.
#pragma once

#include <compare>
#include <string>
#include <vector>

namespace ptc {

// The default is a tensor that simply follows the spec.
struct LearnedLayout {
  // Takes the place of the spec's splits along one axis of the mesh.
  struct Cut {
    static constexpr int kReplicated = -1;
    static constexpr int kUnknown = -2;

    std::string axis;
    // Cut as torch.chunk does, unless it is one of the above.
    int dim = kReplicated;
    // Cuts with the same number were seen at once, so the order between them is known.
    int sighting = 0;

    friend auto operator<=>(const Cut&, const Cut&) = default;
  };

  // The ranks give their own boxes, and so are not bound by the spec.
  bool stated = false;
  // The spec's rule for this name cannot be applied to this tensor.
  bool misfit = false;
  // Ranks saved it where the spec does not put it, so any rank may load it.
  bool everywhere = false;
  // Applied in order, after the spec's splits along other axes.
  std::vector<Cut> cuts;
  // If not 0: in a pipeline this long it is on `stages`, and for others nothing is known.
  int stage_count = 0;
  std::vector<int> stages;

  friend auto operator<=>(const LearnedLayout&, const LearnedLayout&) = default;
};

}  // namespace ptc
