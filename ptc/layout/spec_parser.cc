// ParseSpec.

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "ptc/layout/json_field.h"
#include "ptc/layout/layouts.h"
#include "ptc/layout/spec.h"
#include "ptc/layout/spec_data.h"
#include "ptc/status.h"

namespace ptc {
namespace {

constexpr size_t kMaxAxes = 16;
constexpr size_t kMaxAxisNameBytes = 32;
constexpr size_t kMaxPatternBytes = 4096;
// Of rules, sections, stages, meshes, ties and flat buffers.
constexpr size_t kMaxItems = 4096;
constexpr size_t kMaxTensors = 1 << 20;
constexpr int kMaxNumbered = 1 << 16;
constexpr int64_t kMaxSize = kMaxTensorBytes;
constexpr int64_t kMaxMultiple = 1 << 20;

template <typename Axes>
auto FindAxis(Axes& axes, const std::string& name) {
  return std::find_if(axes.begin(), axes.end(),
                      [&](const auto& axis) { return axis.name == name; });
}

template <typename Axes>
bool HasAxis(const Axes& axes, const std::string& name) {
  return FindAxis(axes, name) != axes.end();
}

Pattern ReadPattern(const JsonField& field) {
  const std::string text = field.String();
  if (text.size() > kMaxPatternBytes) {
    field.Fail(absl::StrCat("a pattern may have at most ", kMaxPatternBytes, " bytes"));
    return {};
  }
  const absl::StatusOr<Pattern> pattern = Pattern::Compile(text);
  field.Check(pattern.status());
  return pattern.value_or(Pattern());
}

std::string ReadName(const JsonField& field) {
  std::string name = field.String();
  field.Check(CheckTensorName(name));
  return name;
}

std::string ReadNewAxisName(const JsonField& field) {
  std::string name = field.String();
  if (name.empty() || name.size() > kMaxAxisNameBytes ||
      !std::all_of(name.begin(), name.end(),
                   [](char c) { return absl::ascii_isalnum(c) || c == '_'; })) {
    field.Fail(
        absl::StrCat("an axis name has 1 to ", kMaxAxisNameBytes, " letters, digits and '_'"));
  }
  return name;
}

int ReadCountKey(const std::string& key, const JsonField& field) {
  int count = 0;
  if (absl::SimpleAtoi(key, &count) && count >= 1 && count <= kMaxRanks) return count;
  field.Fail(absl::StrCat("the key must be a whole number from 1 to ", kMaxRanks));
  return 1;
}

int ReadStage(const JsonField& field) {
  if (!field.is_string()) return field.Integer(-kMaxRanks, kMaxRanks);
  const std::string word = field.String();
  if (word != "first" && word != "last") field.Fail(R"(expected "first", "last" or a number)");
  return word == "first" ? 0 : -1;
}

class SpecReader {
 public:
  absl::StatusOr<Spec> Read(const JsonField& root) {
    if (const int64_t version = root["version"].IntegerOr(1, 1, INT32_MAX); version != 1) {
      root["version"].Fail(absl::StrCat("this release reads version 1, not ", version));
    }
    root.AllowKeys({"version", "comment", "axis_order", "data_axes", "expert_grid", "meshes",
                    "layers", "experts", "rules", "tied", "flat", "tensors"});
    ReadAxes(root["axis_order"], root["data_axes"]);
    for (const JsonField& field : root["expert_grid"].Items(kMaxAxes)) ReadGridAxis(field);
    if (root["layers"].present()) ReadLayers(root["layers"]);
    if (root["experts"].present()) ReadExperts(root["experts"]);
    ReadRules(root["rules"]);
    ReadTies(root["tied"]);
    for (const JsonField& field : root["tensors"].Items(kMaxTensors)) {
      ReadTensor(field);
      PTC_RETURN_IF_ERROR(root.status());
    }
    ReadFlatBuffers(root["flat"]);
    PTC_RETURN_IF_ERROR(root.status());
    ReadMeshes(root["meshes"]);
    PTC_RETURN_IF_ERROR(root.status());
    PTC_RETURN_IF_ERROR(CheckRulesFitTensors());
    return Spec(spec_);
  }

 private:
  // One axis or a list of them.
  std::vector<std::string> ReadAxisNames(const JsonField& field, bool grid_too) const {
    std::vector<std::string> names;
    for (const JsonField& item : field.Items(kMaxAxes)) {
      const std::string& name = names.emplace_back(item.String());
      if (!HasAxis(spec_->axes, name) && !(grid_too && HasAxis(spec_->expert_grid, name))) {
        const auto format = [](std::string* out, const Mesh::Axis& axis) { *out += axis.name; };
        item.Fail(absl::StrCat("unknown axis '", name, "'; the axes are ",
                               absl::StrJoin(spec_->axes, ", ", format),
                               ", and axis_order may add more"));
      }
    }
    return names;
  }

  std::vector<std::string> ReadCutAxes(const JsonField& field) const {
    std::vector<std::string> names = ReadAxisNames(field, /*grid_too=*/true);
    if (names.empty()) field.Fail("missing; expected an axis or a list of axes");
    return names;
  }

  void ReadAxes(const JsonField& order, const JsonField& data) {
    std::vector<Mesh::Axis>& axes = spec_->axes;
    std::vector<Mesh::Axis> listed;
    for (const JsonField& field : order.Items(kMaxAxes)) {
      const std::string name = ReadNewAxisName(field);
      if (HasAxis(listed, name)) field.Fail(absl::StrCat("axis ", name, " is given twice"));
      listed.push_back({name});
      if (const auto known = FindAxis(axes, name); known != axes.end()) {
        listed.back() = *known;
        axes.erase(known);
      }
    }
    axes.insert(axes.end(), listed.begin(), listed.end());
    if (!data.present()) return;
    const std::vector<std::string> names = ReadAxisNames(data, /*grid_too=*/false);
    for (Mesh::Axis& axis : axes) axis.data = std::count(names.begin(), names.end(), axis.name) > 0;
  }

  void ReadGridAxis(const JsonField& field) {
    field.AllowKeys({"axis", "size"});
    GridAxis axis{ReadNewAxisName(field["axis"])};
    if (HasAxis(spec_->axes, axis.name) || HasAxis(spec_->expert_grid, axis.name)) {
      field["axis"].Fail(absl::StrCat("there is an axis ", axis.name, " already"));
    }
    const JsonField size = field["size"];
    if (size.is_string() || size.is_list()) {
      axis.size_of = ReadAxisNames(size, /*grid_too=*/false);
    } else {
      axis.factor = size.IntegerOr(1, 1, kMaxRanks);
    }
    axis.rest = !size.present();
    for (const GridAxis& other : spec_->expert_grid) {
      if (axis.rest && other.rest) field.Fail("only one axis may go without a size");
    }
    spec_->expert_grid.push_back(std::move(axis));
  }

  static void ReadNumbering(const JsonField& field, Numbering& numbering) {
    numbering.pattern = ReadPattern(field["pattern"]);
    if (numbering.pattern.group_count() < 1) {
      field["pattern"].Fail(R"(needs a group around the number, as in "layers\\.(\\d+)\\.")");
    }
    numbering.count = field["count"].Integer(1, kMaxNumbered);
    for (const auto& [key, list] : field["map"].Entries()) {
      const int size = ReadCountKey(key, list);
      std::vector<int>& map = numbering.maps[size];
      for (const JsonField& item : list.Items(kMaxNumbered)) {
        map.push_back(item.Integer(0, size - 1));
      }
      if (map.size() != numbering.count) {
        list.Fail(absl::StrCat("has ", map.size(), " items, but count is ", numbering.count));
      }
    }
  }

  void ReadLayers(const JsonField& field) {
    field.AllowKeys({"pattern", "count", "virtual", "map"});
    ReadNumbering(field, spec_->layers);
    spec_->layers.axes = {kPipelineAxis};
    spec_->layers.runs = field["virtual"].IntegerOr(1, 1, spec_->layers.count);
  }

  void ReadExperts(const JsonField& field) {
    field.AllowKeys({"pattern", "count", "axis", "map"});
    ReadNumbering(field, spec_->experts);
    spec_->experts.axes = {"ep"};
    if (field["axis"].present()) spec_->experts.axes = ReadCutAxes(field["axis"]);
  }

  Split ReadSplit(const JsonField& field) const {
    field.AllowKeys({"axis", "dim", "sections", "unit", "groups", "pad", "replicate"});
    Split split{ReadCutAxes(field["axis"])};
    split.place = field.place();
    split.dim = field["dim"].Integer(-kMaxDimensions, kMaxDimensions - 1);
    const JsonField sections = field["sections"];
    if (sections.is_list()) {
      for (const JsonField& item : sections.Items(kMaxItems)) {
        split.sections.push_back(item.Integer(0, kMaxSize));
      }
      if (split.sections.empty()) sections.Fail("the list is empty");
    } else {
      split.section_count = sections.IntegerOr(1, 1, kMaxItems);
    }
    split.unit = field["unit"].IntegerOr(1, 1, kMaxSize);
    split.groups = field["groups"].IntegerOr(0, 1, kMaxItems);
    split.pad = field["pad"].IntegerOr(0, 1, kMaxMultiple);
    split.replicate = field["replicate"].Flag();
    if (split.pad > 0 && sections.present()) field.Fail("pad and sections do not go together");
    if (split.pad % split.unit != 0) field.Fail("pad must be a multiple of unit");
    if (split.groups > 0 && !sections.present()) field.Fail("groups needs sections");
    return split;
  }

  void ReadRule(const JsonField& field) {
    field.AllowKeys({"match", "stages", "split", "transpose", "comment"});
    Rule rule{ReadPattern(field["match"])};
    for (const JsonField& item : field["stages"].Items(kMaxItems)) {
      rule.stages.push_back(ReadStage(item));
    }
    if (field["stages"].present() && rule.stages.empty()) field["stages"].Fail("the list is empty");
    std::vector<std::string> used;
    for (const JsonField& item : field["split"].Items(kMaxAxes)) {
      for (const std::string& axis : rule.splits.emplace_back(ReadSplit(item)).axes) {
        if (std::count(used.begin(), used.end(), axis) > 0) {
          item.Fail(absl::StrCat("axis ", axis, " cuts twice, so no rank would hold some parts"));
        }
        used.push_back(axis);
      }
    }
    rule.transpose = field["transpose"].Flag();
    spec_->rules.push_back(std::move(rule));
  }

  void ReadRules(const JsonField& list) {
    std::vector<Pattern> patterns;
    for (const JsonField& field : list.Items(kMaxItems)) {
      ReadRule(field);
      patterns.push_back(spec_->rules.back().match);
    }
    if (list.status().ok()) spec_->rule_patterns = PatternList(patterns);
  }

  void ReadTies(const JsonField& list) {
    std::vector<Pattern> patterns;
    for (const JsonField& field : list.Items(kMaxItems)) {
      field.AllowKeys({"name", "to"});
      spec_->ties.push_back({ReadName(field["name"]), ReadName(field["to"])});
      if (!list.status().ok()) return;
      patterns.push_back(Pattern::Literal(spec_->ties.back().name));
    }
    spec_->tie_patterns = PatternList(patterns);
  }

  void ReadTensor(const JsonField& field) {
    field.AllowKeys({"name", "dtype", "shape"});
    Tensor tensor{ReadName(field["name"])};
    const absl::StatusOr<DType> dtype = ParseDType(field["dtype"].String());
    field["dtype"].Check(dtype.status());
    tensor.dtype = dtype.value_or(DType::kU8);
    const JsonField shape = field["shape"];
    if (!shape.present()) shape.Fail("missing; expected a list of sizes");
    for (const JsonField& size : shape.Items(kMaxDimensions)) {
      tensor.shape.push_back(size.Integer(0, kMaxSize));
    }
    field.Check(WithContext(CheckShape(tensor.shape, ElementBytes(tensor.dtype)), tensor.name));
    if (!spec_->tensor_index.emplace(tensor.name, spec_->tensors.size()).second) {
      field.Fail(absl::StrCat("'", tensor.name, "' is listed twice"));
    }
    spec_->tensors.push_back(std::move(tensor));
  }

  static FlatBuffer::Packing ReadPacking(const JsonField& field) {
    FlatBuffer::Packing packing;
    const std::string style = field["style"].String();
    if (style == "zero1" || style == "zero2") {
      field.AllowKeys({"name", "match", "axis", "style", "round_robin"});
      packing.round_robin = field["round_robin"].Flag();
    } else if (style == "zero3") {
      field.AllowKeys({"name", "match", "axis", "style"});
      packing.style = FlatBuffer::Style::kZero3;
    } else if (style == "megatron") {
      field.AllowKeys(
          {"name", "match", "axis", "style", "bucket_size", "bucket_multiple", "shared_embedding"});
      packing.style = FlatBuffer::Style::kMegatron;
      const JsonField size = field["bucket_size"];
      if (size.is_string() && size.String() == "default") {
        packing.bucket_size = 40'000'000;
        packing.bucket_size_per_rank = 1'000'000;
      } else {
        packing.bucket_size = size.IntegerOr(packing.bucket_size, 1, kMaxSize);
      }
      packing.bucket_multiple =
          field["bucket_multiple"].IntegerOr(packing.bucket_multiple, 1, kMaxMultiple);
    } else {
      field["style"].Fail(R"(expected "zero1", "zero2", "zero3" or "megatron")");
    }
    return packing;
  }

  void ReadFlatBuffer(const JsonField& field) {
    FlatBuffer buffer{ReadName(field["name"]), {"dp"}, ReadPacking(field)};
    if (field["axis"].present()) buffer.axes = ReadCutAxes(field["axis"]);
    if (field["shared_embedding"].present())
      buffer.shared_embedding = ReadPattern(field["shared_embedding"]);
    const int index = spec_->flat.size();
    if (spec_->tensor_index.contains(buffer.name) ||
        !spec_->flat_index.emplace(buffer.name, index).second) {
      field["name"].Fail(absl::StrCat("'", buffer.name, "' names a tensor or another buffer"));
    }
    spec_->flat.push_back(std::move(buffer));
  }

  void ReadFlatBuffers(const JsonField& list) {
    const std::vector<JsonField> fields = list.Items(kMaxItems);
    std::vector<Pattern> patterns;
    for (const JsonField& field : fields) {
      ReadFlatBuffer(field);
      patterns.push_back(ReadPattern(field["match"]));
    }
    if (!list.status().ok()) return;
    const PatternList matches(patterns);
    for (int position = 0; position < spec_->tensors.size(); ++position) {
      const Tensor& tensor = spec_->tensors[position];
      const std::optional<int> buffer = matches.FirstMatch(tensor.name);
      if (!buffer) continue;
      std::vector<int>& members = spec_->flat[*buffer].members;
      spec_->memberships[tensor.name] = {*buffer, static_cast<int>(members.size())};
      members.push_back(position);
      const Tensor& first = spec_->tensors[members[0]];
      if (tensor.dtype != first.dtype) {
        return fields[*buffer].Fail(
            absl::StrFormat("a buffer has one dtype, but '%s' is %s and '%s' is %s", first.name,
                            ToString(first.dtype), tensor.name, ToString(tensor.dtype)));
      }
    }
    for (size_t buffer = 0; buffer < fields.size(); ++buffer) {
      if (!spec_->flat[buffer].members.empty()) continue;
      fields[buffer]["match"].Fail(
          "matches none of the spec's tensors, or only those of earlier buffers");
    }
  }

  void ReadMeshes(const JsonField& field) {
    const std::vector<std::pair<std::string, JsonField>> entries = field.Entries();
    if (entries.size() > kMaxItems) field.Fail(absl::StrCat("more than ", kMaxItems, " meshes"));
    for (const auto& [key, text] : entries) {
      const int count = ReadCountKey(key, text);
      const absl::StatusOr<Mesh> mesh = ParseMesh(Spec(spec_), text.String());
      text.Check(mesh.status());
      if (!mesh.ok()) return;
      if (mesh->size() != count) {
        text.Fail(absl::StrCat(mesh->ToString(), " has ", mesh->size(), " ranks, not ", count));
      }
      spec_->meshes.emplace(count, *mesh);
    }
  }

  // What does not fit on one device is wrong on any mesh.
  absl::Status CheckRulesFitTensors() const {
    Layouts layouts = Layouts::OnOneRank(Spec(spec_));
    for (const Tensor& tensor : spec_->tensors) PTC_RETURN_IF_ERROR(layouts.Of(tensor).status());
    return absl::OkStatus();
  }

  std::shared_ptr<SpecData> spec_ = std::make_shared<SpecData>();
};

}  // namespace

absl::StatusOr<Spec> ParseSpec(absl::string_view json) {
  if (json.size() > kMaxSpecBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("a spec may have at most ", kMaxSpecBytes >> 20, " MiB"));
  }
  PTC_ASSIGN_OR_RETURN(const JsonField root, JsonField::Parse(json));
  return SpecReader().Read(root);
}

}  // namespace ptc
