#include "ptc/layout/learning.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <utility>
#include <vector>

#include "ptc/geometry/overlay.h"

namespace ptc {
namespace {

// Real jobs need a few dozen.
constexpr int kMaxGuesses = 2000;
// A larger tensor that one rank holds is more likely that rank's own, as ZeRO's moments are.
constexpr int64_t kMaxBufferElements = 4 << 20;

class Learner {
 public:
  Learner(Layouts& layouts, const Tensor& tensor, absl::Span<const HeldBox> held)
      : layouts_(layouts), mesh_(layouts.mesh()), tensor_(tensor), held_(held) {
    for (const Mesh::Axis& axis : mesh_.axes()) {
      if (axis.size > 1 && axis.name != kPipelineAxis) axes_.push_back(axis.name);
    }
  }

  LearnedLayout Run(const LearnedLayout& previous) {
    LearnedLayout learned = previous;
    learned.stated = true;
    learned.everywhere = false;
    const absl::StatusOr<Layout> by_spec = layouts_.Of(tensor_);
    learned.misfit = !by_spec.ok();
    const bool trusted = by_spec.ok() && layouts_.spec().HasRules();
    // Without elements there is nothing to move, so any layout is right.
    if (Volume(tensor_.shape) == 0) return {.everywhere = true};

    if (mesh_.AxisSize(kPipelineAxis) > 1) LearnStages(trusted ? &*by_spec : nullptr, learned);
    if (tensor_.shape.empty() || axes_.empty() || StillHolds(learned, trusted)) return learned;

    std::erase_if(learned.cuts, [&](const LearnedLayout::Cut& cut) { return IsActive(cut.axis); });
    if (trusted && Explains(learned)) return learned;
    // The cuts that are learned now come last and have sighting 0.
    std::set<int> sightings;
    for (const LearnedLayout::Cut& cut : learned.cuts) sightings.insert(cut.sighting);
    for (LearnedLayout::Cut& cut : learned.cuts) {
      cut.sighting = 1 + std::distance(sightings.begin(), sightings.find(cut.sighting));
    }
    if (trusted && Guess(learned, AxesWithoutRule())) return learned;
    if (Guess(learned, axes_)) return learned;
    const int dim =
        IsSavedForAll() ? LearnedLayout::Cut::kReplicated : LearnedLayout::Cut::kUnknown;
    for (const std::string& axis : axes_) learned.cuts.push_back({axis, dim});
    return learned;
  }

 private:
  // By dim, the axes that cut it, in order.
  using Effect = std::vector<std::vector<std::string>>;

  bool IsActive(const std::string& axis) const { return mesh_.AxisSize(axis) > 1; }

  void LearnStages(const Layout* by_spec, LearnedLayout& learned) const {
    std::set<int> seen;
    for (const HeldBox& held : held_) seen.insert(mesh_.Coordinate(held.rank, kPipelineAxis));
    std::set<int> expected;
    for (int rank = 0; by_spec != nullptr && rank < mesh_.size(); ++rank) {
      if (by_spec->Holds(rank)) expected.insert(mesh_.Coordinate(rank, kPipelineAxis));
    }
    learned.stage_count = seen == expected ? 0 : mesh_.AxisSize(kPipelineAxis);
    learned.stages.clear();
    if (seen != expected) learned.stages.assign(seen.begin(), seen.end());
  }

  // Whether what was learned is right as it stands, and has nothing left to learn from this mesh.
  bool StillHolds(const LearnedLayout& learned, bool trusted) const {
    std::set<int> sightings;
    size_t known = 0;
    for (const LearnedLayout::Cut& cut : learned.cuts) {
      if (!IsActive(cut.axis)) continue;
      if (cut.dim == LearnedLayout::Cut::kUnknown) return false;
      sightings.insert(cut.sighting);
      ++known;
    }
    return sightings.size() == 1 && (trusted || known == axes_.size()) && Explains(learned);
  }

  // Whether a stage's first rank saved it whole, as it does a buffer that all ranks will load.
  bool IsSavedForAll() const {
    const auto whole_on_first = [&](const HeldBox& held) {
      const auto first = [&](const std::string& axis) {
        return mesh_.Coordinate(held.rank, axis) == 0;
      };
      return *held.box == WholeBox(tensor_.shape) && std::ranges::all_of(axes_, first);
    };
    return Volume(tensor_.shape) <= kMaxBufferElements &&
           std::ranges::all_of(held_, whole_on_first);
  }

  std::vector<std::string> AxesWithoutRule() const {
    std::vector<std::string> axes = axes_;
    if (const Rule* rule = layouts_.spec().FindRule(tensor_.name)) {
      for (const Split& split : rule->splits) {
        for (const std::string& axis : split.axes) std::erase(axes, axis);
      }
    }
    return axes;
  }

  bool Explains(const LearnedLayout& learned) const {
    const absl::StatusOr<Layout> layout = layouts_.Of(tensor_, learned);
    if (!layout.ok()) return false;
    std::vector<Box> expected;
    std::vector<Box> seen;
    const HeldBox* next = held_.begin();
    for (int rank = 0; rank < mesh_.size(); ++rank) {
      expected.clear();
      seen.clear();
      layout->AppendBoxes(rank, expected);
      for (; next != held_.end() && next->rank == rank; ++next) seen.push_back(*next->box);
      if (!SameElements(expected, seen)) return false;
    }
    return true;
  }

  // Tries every way for `axes` to cut the tensor, and adds the one that explains the shards. Adds
  // none if two do that could differ on another mesh.
  bool Guess(LearnedLayout& learned, const std::vector<std::string>& axes) {
    dims_ = {LearnedLayout::Cut::kReplicated};
    // Only a cut that had a single row to share out leaves no sign of its dim and its turn.
    wanted_explanations_ = 1;
    for (int dim = 0; dim < tensor_.shape.size(); ++dim) {
      int64_t least = INT64_MAX;
      for (const HeldBox& held : held_) least = std::min(least, (*held.box)[dim].size());
      if (least == 1 || least < tensor_.shape[dim]) dims_.push_back(dim);
      if (least == 1) wanted_explanations_ = 2;
    }
    std::vector<int> order(axes.size());
    std::iota(order.begin(), order.end(), 0);
    guesses_ = 0;
    explanations_.clear();
    do {
      LearnedLayout guess = learned;
      for (const int index : order) guess.cuts.push_back({axes[index]});
      GuessDims(guess, learned.cuts.size());
    } while (!DoneGuessing() && std::next_permutation(order.begin(), order.end()));
    if (explanations_.size() != 1) return false;
    learned = std::move(explanations_.begin()->second);
    return true;
  }

  bool DoneGuessing() const {
    return guesses_ >= kMaxGuesses || explanations_.size() >= wanted_explanations_;
  }

  void GuessDims(LearnedLayout& guess, size_t index) {
    if (index == guess.cuts.size()) {
      ++guesses_;
      if (Explains(guess)) explanations_.try_emplace(EffectOf(guess), guess);
      return;
    }
    for (size_t next = 0; next < dims_.size() && !DoneGuessing(); ++next) {
      guess.cuts[index].dim = dims_[next];
      GuessDims(guess, index + 1);
    }
  }

  // Cuts of a dim of size 1 are all alike: they leave everything to coordinate 0.
  Effect EffectOf(const LearnedLayout& learned) const {
    Effect effect(tensor_.shape.size());
    for (const LearnedLayout::Cut& cut : learned.cuts) {
      if (cut.dim >= 0 && tensor_.shape[cut.dim] > 1) effect[cut.dim].push_back(cut.axis);
    }
    return effect;
  }

  Layouts& layouts_;
  const Mesh& mesh_;
  const Tensor& tensor_;
  absl::Span<const HeldBox> held_;
  // Those above size 1, but for the pipeline.
  std::vector<std::string> axes_;
  std::vector<int> dims_;
  int guesses_ = 0;
  size_t wanted_explanations_ = 1;
  std::map<Effect, LearnedLayout> explanations_;
};

}  // namespace

LearnedLayout Learn(Layouts& layouts, const Tensor& tensor, absl::Span<const HeldBox> held,
                    const LearnedLayout& previous) {
  return Learner(layouts, tensor, held).Run(previous);
}

}  // namespace ptc
