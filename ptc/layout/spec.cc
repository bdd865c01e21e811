#include "ptc/layout/spec.h"

#include <algorithm>
#include <optional>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "ptc/layout/rank_grid.h"
#include "ptc/layout/spec_data.h"
#include "ptc/status.h"

namespace ptc {
namespace {

Mesh WithDataSize(const Mesh& mesh, int size) {
  std::vector<Mesh::Axis> axes = mesh.axes();
  for (Mesh::Axis& axis : axes) {
    if (axis.name == "dp") axis.size = size;
  }
  return Mesh(std::move(axes));
}

}  // namespace

const Rule* SpecData::FindRule(absl::string_view name) const {
  const std::optional<int> index = rule_patterns.FirstMatch(name);
  return index ? &rules[*index] : nullptr;
}

const Tensor* SpecData::FindTensor(absl::string_view name) const {
  const auto found = tensor_index.find(name);
  return found == tensor_index.end() ? nullptr : &tensors[found->second];
}

std::string SpecData::Untie(const std::string& name) const {
  const std::optional<int> index = tie_patterns.FirstMatch(name);
  if (!index) return name;
  const Tie& tie = ties[*index];
  return std::string(name).replace(name.find(tie.name), tie.name.size(), tie.to);
}

Spec::Spec() : data_(std::make_shared<const SpecData>()) {}

const std::vector<Tensor>& Spec::tensors() const { return data_->tensors; }

std::vector<std::string> Spec::Warnings(absl::Span<const Tensor> tensors) const {
  std::vector<std::string> warnings;
  if (tensors.empty()) return warnings;
  // Patterns other than the rules', and how a warning names each.
  std::vector<Pattern> patterns;
  std::vector<std::string> places;
  const auto expect = [&](const Pattern& pattern, const std::string& key, const std::string& text) {
    if (text.empty()) return;
    patterns.push_back(pattern);
    places.push_back(absl::StrFormat("%s ('%s')", key, text));
  };
  expect(data_->layers.pattern, "layers.pattern", data_->layers.pattern.text());
  expect(data_->experts.pattern, "experts.pattern", data_->experts.pattern.text());
  for (size_t index = 0; index < data_->flat.size(); ++index) {
    const Pattern& pattern = data_->flat[index].shared_embedding;
    expect(pattern, absl::StrFormat("flat[%d].shared_embedding", index), pattern.text());
  }
  for (size_t index = 0; index < data_->ties.size(); ++index) {
    const std::string& to = data_->ties[index].to;
    expect(Pattern::Literal(to), absl::StrFormat("tied[%d].to", index), to);
  }
  const PatternList others(patterns);
  absl::flat_hash_set<int> matched_others;
  absl::flat_hash_set<int> matched_rules;
  absl::flat_hash_set<int> applied_rules;
  for (const Tensor& tensor : tensors) {
    for (const int index : others.Matches(tensor.name)) matched_others.insert(index);
    const std::vector<int> rules = data_->rule_patterns.Matches(tensor.name);
    matched_rules.insert(rules.begin(), rules.end());
    if (!rules.empty()) applied_rules.insert(std::ranges::min(rules));
  }

  for (int index = 0; index < places.size(); ++index) {
    if (!matched_others.contains(index)) warnings.push_back(places[index] + " matches no tensor");
  }
  for (int index = 0; index < data_->rules.size(); ++index) {
    const std::string text = data_->rules[index].match.text();
    // A last rule for all other tensors is no mistake if there are none.
    if (applied_rules.contains(index) || (text.empty() && index + 1 == data_->rules.size())) {
      continue;
    }
    warnings.push_back(absl::StrFormat(
        "rules[%d] ('%s') matches no tensor%s", index, text,
        matched_rules.contains(index) ? " that an earlier rule does not take first" : ""));
  }
  return warnings;
}

std::vector<std::string> Spec::SnapshotWarnings(absl::Span<const Tensor> saved) const {
  if (tensors().empty()) return Warnings(saved);
  const auto without_digits = [](std::string name) {
    std::erase_if(name, absl::ascii_isdigit);
    return name;
  };
  absl::flat_hash_set<absl::string_view> names;
  absl::flat_hash_set<std::string> kinds;
  for (const Tensor& tensor : saved) {
    names.insert(tensor.name);
    kinds.insert(without_digits(tensor.name));
  }
  std::vector<std::string> warnings;
  for (const Tensor& tensor : tensors()) {
    if (names.contains(tensor.name) || !kinds.contains(without_digits(tensor.name))) continue;
    warnings.push_back(
        absl::StrFormat("no rank saved '%s', though others like it were saved", tensor.name));
  }
  return warnings;
}

absl::StatusOr<Mesh> ParseMesh(const Spec& spec, absl::string_view text) {
  const auto error = [&](const auto&... reason) {
    return absl::InvalidArgumentError(
        absl::StrCat("mesh '", absl::CHexEscape(text), "': ", reason...));
  };
  constexpr const char* kSyntax = "write AXIS=SIZE with commas between, as in tp=4,pp=2";
  if (text.empty()) return error(kSyntax);
  std::vector<Mesh::Axis> axes = spec.data().axes;
  absl::flat_hash_set<absl::string_view> seen;
  int64_t ranks = 1;
  for (const absl::string_view item : absl::StrSplit(text, ',')) {
    const std::vector<absl::string_view> sides = absl::StrSplit(item, '=');
    if (sides.size() != 2) return error(kSyntax);
    const absl::string_view name = absl::StripAsciiWhitespace(sides[0]);
    const auto axis = std::find_if(axes.begin(), axes.end(),
                                   [&](const Mesh::Axis& known) { return known.name == name; });
    if (axis == axes.end()) {
      const auto format = [](std::string* out, const Mesh::Axis& known) { *out += known.name; };
      return error("unknown axis '", absl::CHexEscape(name), "'; the axes are ",
                   absl::StrJoin(axes, ", ", format), ", and a spec's axis_order may add more");
    }
    if (!seen.insert(name).second) return error("axis ", name, " is given twice");
    if (!absl::SimpleAtoi(sides[1], &axis->size) || axis->size < 1) {
      return error("the size of ", name, " must be a whole number from 1 to ", kMaxRanks);
    }
    ranks *= axis->size;
    if (ranks > kMaxRanks) return error("more than ", kMaxRanks, " ranks");
  }
  Mesh mesh(std::move(axes));
  PTC_RETURN_IF_ERROR(RankGrid::Create(spec.data(), mesh).status());
  return mesh;
}

absl::StatusOr<Mesh> ChooseMesh(const Spec& spec, const Mesh& current, int device_count) {
  const std::map<int, Mesh>& listed = spec.data().meshes;
  if (const auto found = listed.find(device_count); found != listed.end()) return found->second;
  const int step = current.size() / current.AxisSize("dp");
  const auto works = [&](int count) {
    return count > 0 && count <= kMaxRanks && count % step == 0 &&
           RankGrid::Create(spec.data(), WithDataSize(current, count / step)).ok();
  };
  if (works(device_count)) return WithDataSize(current, device_count / step);

  std::vector<int> nearest;
  for (const int direction : {-1, 1}) {
    for (int count = std::clamp(device_count, 0, kMaxRanks + 1) + direction;
         count > 0 && count <= kMaxRanks; count += direction) {
      if (listed.contains(count) || works(count)) {
        nearest.push_back(count);
        break;
      }
    }
  }
  return absl::InvalidArgumentError(absl::StrFormat(
      "no mesh for %d device%s: the spec lists none, and changing only dp of %s gives none; the "
      "nearest count%s %s, or give a mesh",
      device_count, device_count == 1 ? "" : "s", current.ToString(),
      nearest.size() == 1 ? " that works is" : "s that work are", absl::StrJoin(nearest, " and ")));
}

}  // namespace ptc
