#include "ptc/layout/layouts.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "ptc/layout/padding.h"
#include "ptc/status.h"

namespace ptc {
namespace {

constexpr int64_t kMaxBoxes = 1 << 16;

const Split& PlainChunks() {
  static const Split& split = *new Split;
  return split;
}

// Numbers are dealt in consecutive runs, of which the first get one more, and runs in turn.
int Deal(const Numbering& numbering, int number, int size) {
  if (const auto map = numbering.maps.find(size); map != numbering.maps.end()) {
    return map->second[number];
  }
  const int64_t runs = int64_t{size} * numbering.runs;
  const int64_t length = numbering.count / runs;
  const int64_t longer = numbering.count % runs;
  const int64_t run =
      number < longer * (length + 1) ? number / (length + 1) : (number - longer) / length;
  return run % size;
}

// Follows the sizes that ranks' arrays can have from cut to cut.
absl::Status CheckCutsFit(const Layout& layout) {
  const auto is_fussy = [](const Split& split) {
    return !split.sections.empty() || split.section_count > 1 || split.unit > 1 || split.pad > 0;
  };
  int64_t boxes = 1;
  Dims largest = layout.shape;
  for (const Layout::Cut& cut : layout.cuts) {
    const Split& split = *cut.split;
    if (!is_fussy(split)) continue;
    boxes *= std::max<int64_t>(split.sections.size(), split.section_count) *
             std::max<int64_t>(split.groups, 1);
    if (boxes > kMaxBoxes) {
      return absl::InvalidArgumentError(
          absl::StrCat(split.place, ": makes a shard of more than ", kMaxBoxes, " boxes"));
    }
    if (split.pad > 0) {
      largest[cut.dim] += split.pad;
      PTC_RETURN_IF_ERROR(WithContext(CheckShape(largest, 1), split.place + ": with padding"));
    }
    std::set<int64_t> extents = {layout.shape[cut.dim]};
    for (const Layout::Cut* earlier = layout.cuts.data(); earlier != &cut; ++earlier) {
      if (earlier->dim != cut.dim) continue;
      for (const int64_t extent : std::exchange(extents, {})) {
        for (int coordinate = 0; coordinate < earlier->axes.size(); ++coordinate) {
          LocalArray array({extent}, false);
          array.Cut(*earlier->split, 0, earlier->axes.size(), coordinate);
          extents.insert(array.Extent(0));
        }
      }
    }
    for (const int64_t extent : extents) {
      // A rank that has nothing left needs no sections.
      if (extent == 0 && layout.shape[cut.dim] > 0) continue;
      PTC_RETURN_IF_ERROR(WithContext(CheckSplitFits(split, extent), split.place));
    }
  }
  return absl::OkStatus();
}

}  // namespace

Layouts::Layouts(Spec spec, Mesh mesh, RankGrid grid)
    : spec_(std::move(spec)),
      mesh_(std::move(mesh)),
      grid_(std::move(grid)),
      stages_(grid_.Group({kPipelineAxis})),
      flat_(spec_.data().flat.size()) {}

absl::StatusOr<Layouts> Layouts::Create(const Spec& spec, const Mesh& mesh) {
  PTC_ASSIGN_OR_RETURN(RankGrid grid, RankGrid::Create(spec.data(), mesh));
  return Layouts(spec, mesh, std::move(grid));
}

Layouts Layouts::OnOneRank(const Spec& spec) {
  return {spec, Mesh(), RankGrid::OfOneRank(spec.data())};
}

absl::Status Layouts::AddNumberedPin(const char* key, const Numbering& numbering,
                                     const Tensor& tensor, Layout& layout, AxisNames& axes) const {
  const std::optional<absl::string_view> digits = numbering.pattern.Capture(tensor.name);
  if (!digits) return absl::OkStatus();
  int number = 0;
  if (!absl::SimpleAtoi(*digits, &number) || number < 0 || number >= numbering.count) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s.pattern finds '%s' in its name, but %s.count allows only 0 to %d", key,
                        *digits, key, numbering.count - 1));
  }
  const AxisGroup group = grid_.Group(numbering.axes);
  if (group.size() > 1) layout.pins.push_back({group, {Deal(numbering, number, group.size())}});
  for (const std::string& axis : numbering.axes) axes.push_back(&axis);
  return absl::OkStatus();
}

absl::Status Layouts::AddPins(const Tensor& tensor, const Rule* rule, const LearnedLayout& learned,
                              Layout& layout, AxisNames& axes) const {
  static const std::string& pipeline = *new std::string(kPipelineAxis);
  const int count = stages_.size();
  if (learned.stage_count == count) {
    layout.pins.push_back({stages_, {learned.stages.begin(), learned.stages.end()}});
  } else if (rule != nullptr && !rule->stages.empty()) {
    std::set<int> stages;
    for (const int stage : rule->stages) {
      stages.insert(std::clamp(stage < 0 ? count + stage : stage, 0, count - 1));
    }
    if (count > 1) layout.pins.push_back({stages_, {stages.begin(), stages.end()}});
    axes.push_back(&pipeline);
  } else if (!learned.misfit) {
    PTC_RETURN_IF_ERROR(AddNumberedPin("layers", spec().layers, tensor, layout, axes));
  }
  if (learned.misfit) return absl::OkStatus();
  return AddNumberedPin("experts", spec().experts, tensor, layout, axes);
}

bool Layouts::Overrides(const LearnedLayout& learned, const Split& split) const {
  for (const LearnedLayout::Cut& cut : learned.cuts) {
    for (const std::string& axis : split.axes) {
      if (axis == cut.axis || grid_.OnExpertGrid(axis)) return true;
    }
  }
  return false;
}

absl::StatusOr<Layout> Layouts::ByRule(const Tensor& tensor, const LearnedLayout& learned,
                                       AxisNames axes) const {
  Layout layout{tensor.shape, tensor.owner_rank};
  if (tensor.owner_rank || learned.everywhere) return layout;
  const Rule* rule = learned.misfit ? nullptr : spec().FindRule(tensor.name);
  PTC_RETURN_IF_ERROR(AddPins(tensor, rule, learned, layout, axes));
  const int dimensions = tensor.shape.size();
  if (rule != nullptr && !tensor.opaque && dimensions > 0) {
    layout.transposed = rule->transpose;
    for (const Split& split : rule->splits) {
      if (Overrides(learned, split)) continue;
      if (split.dim < -dimensions || split.dim >= dimensions) {
        return absl::InvalidArgumentError(
            absl::StrFormat("%s: there is no dim %d", split.place, split.dim));
      }
      layout.cuts.push_back(
          {grid_.Group(split.axes), &split, (split.dim + dimensions) % dimensions});
      for (const std::string& axis : split.axes) axes.push_back(&axis);
    }
  }
  for (const LearnedLayout::Cut& cut : learned.cuts) {
    if (cut.dim < 0) continue;
    layout.cuts.push_back({grid_.Group({&cut.axis, 1}), &PlainChunks(), cut.dim});
    axes.push_back(&cut.axis);
  }
  PTC_RETURN_IF_ERROR(grid_.CheckIndependent(axes));
  PTC_RETURN_IF_ERROR(CheckCutsFit(layout));
  return layout;
}

absl::StatusOr<Layout> Layouts::Of(const Tensor& tensor, const LearnedLayout& learned) {
  const auto membership = spec().memberships.find(tensor.name);
  if (membership != spec().memberships.end() && !tensor.owner_rank && !tensor.opaque &&
      !learned.misfit && learned.cuts.empty() && learned.stage_count == 0) {
    const auto [buffer, member] = membership->second;
    PTC_ASSIGN_OR_RETURN(const FlatLayout* flat, Flat(buffer));
    Layout layout = flat->members()[member].layout;
    if (layout.shape != tensor.shape) {
      return absl::InvalidArgumentError(
          absl::StrFormat("'%s' has shape %s, but the spec lists it with %s", tensor.name,
                          ToString(tensor.shape), ToString(layout.shape)));
    }
    layout.flat = flat;
    layout.member = member;
    return layout;
  }
  absl::StatusOr<Layout> layout = ByRule(tensor, learned, {});
  if (layout.ok()) return layout;
  return WithContext(layout.status(), absl::StrFormat("the spec does not fit '%s' of shape %s",
                                                      tensor.name, ToString(tensor.shape)));
}

absl::StatusOr<std::optional<Layout>> Layouts::Predict(const Tensor& tensor,
                                                       const LearnedLayout& learned) {
  if (const std::optional<Padded> padded = PaddedBy(tensor)) {
    const absl::StatusOr<Layout> around = Of(padded->tensor);
    if (around.ok() && around->Padding()) return around->OfPadding(padded->box);
  }
  absl::StatusOr<Layout> layout = Of(tensor, learned);
  if (!learned.stated) return layout;
  if (!layout.ok()) return std::nullopt;

  const bool trusted = spec().HasRules() && !learned.misfit;
  const int stages = stages_.size();
  if (stages > 1 && (learned.stage_count > 0 ? learned.stage_count != stages : !trusted)) {
    return std::nullopt;
  }
  std::vector<const LearnedLayout::Cut*> applied;
  for (const Mesh::Axis& axis : mesh_.axes()) {
    if (axis.size == 1 || axis.name == kPipelineAxis || tensor.shape.empty()) continue;
    const auto cut =
        std::find_if(learned.cuts.begin(), learned.cuts.end(),
                     [&](const LearnedLayout::Cut& known) { return known.axis == axis.name; });
    if (cut == learned.cuts.end()) {
      if (trusted) continue;
      return std::nullopt;
    }
    if (cut->dim == LearnedLayout::Cut::kUnknown) return std::nullopt;
    for (const LearnedLayout::Cut* other : applied) {
      if (cut->dim >= 0 && other->dim == cut->dim && other->sighting != cut->sighting) {
        return std::nullopt;
      }
    }
    applied.push_back(&*cut);
  }
  return layout;
}

absl::StatusOr<const FlatLayout*> Layouts::Flat(int buffer) {
  std::unique_ptr<FlatLayout>& flat = flat_[buffer];
  if (flat) return flat.get();
  const FlatBuffer& wanted = spec().flat[buffer];
  AxisNames axes;
  for (const std::string& axis : wanted.axes) axes.push_back(&axis);
  PTC_RETURN_IF_ERROR(
      WithContext(grid_.CheckIndependent(axes), absl::StrCat("flat[", buffer, "]")));
  std::vector<FlatLayout::Member> members;
  int64_t bytes = 0;
  for (const int index : wanted.members) {
    const Tensor& tensor = spec().tensors[index];
    absl::StatusOr<Layout> layout = ByRule(tensor, {}, axes);
    if (!layout.ok()) {
      return WithContext(layout.status(),
                         absl::StrFormat("the spec does not fit '%s' of shape %s in flat[%d]",
                                         tensor.name, ToString(tensor.shape), buffer));
    }
    bytes += tensor.SizeBytes();
    if (bytes > kMaxTensorBytes) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "flat[%d] is too large; the limit is %d TiB", buffer, kMaxTensorBytes >> 40));
    }
    members.push_back({*std::move(layout), wanted.shared_embedding.Matches(tensor.name)});
  }
  flat = std::make_unique<FlatLayout>(wanted.packing, grid_.Group(wanted.axes), stages_,
                                      std::move(members));
  flat->set_kind(flat_kinds_.emplace(flat->Signature(), buffer).first->second);
  return flat.get();
}

std::optional<Dims> Layouts::GlobalShape(const std::string& name, const Dims& local_shape) const {
  const Rule* rule = spec().FindRule(name);
  if (rule == nullptr || local_shape.empty()) return local_shape;
  for (const Split& split : rule->splits) {
    if (split.pad > 0 || grid_.Group(split.axes).size() > 1) return std::nullopt;
  }
  return LocalArray(local_shape, rule->transpose).Shape();
}

}  // namespace ptc
