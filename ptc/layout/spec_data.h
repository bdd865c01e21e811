// What a spec says, for the code in ptc/. docs/spec.md describes each field.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "ptc/geometry/shard.h"
#include "ptc/layout/mesh.h"
#include "ptc/layout/pattern.h"

namespace ptc {

inline constexpr const char* kPipelineAxis = "pp";

struct Split {
  // Counted through as one axis, the last fastest.
  std::vector<std::string> axes;
  // Negative: from the end.
  int dim = 0;
  // Sizes; if empty, `section_count` equal sections.
  std::vector<int64_t> sections;
  int64_t section_count = 1;
  int64_t unit = 1;
  // If not 0, the sections are interleaved in this many groups, and then cut as one.
  int64_t groups = 0;
  // If not 0, the dimension is first padded to a multiple of this times the axis size.
  int64_t pad = 0;
  // Whether ranks share units when there are too few for one each.
  bool replicate = false;
  // For messages, such as "rules[2].split[0]".
  std::string place;
};

struct Rule {
  Pattern match;
  // Negative: from the end. Empty if the rule lists none.
  std::vector<int> stages;
  std::vector<Split> splits;
  bool transpose = false;
};

// Numbered things, layers or experts, that are dealt to the coordinates of an axis.
struct Numbering {
  Pattern pattern;
  // 0 if the spec has none.
  int count = 0;
  std::vector<std::string> axes;
  // How many runs each coordinate gets.
  int runs = 1;
  // By axis size, each number's coordinate.
  std::map<int, std::vector<int>> maps;
};

// An axis of the second grid over the ranks of a pipeline stage.
struct GridAxis {
  std::string name;
  // The product of `factor` and these mesh axes' sizes, unless it takes the rest.
  std::vector<std::string> size_of;
  int factor = 1;
  bool rest = false;
};

struct FlatBuffer {
  enum class Style { kZero1, kZero3, kMegatron };
  struct Packing {
    Style style = Style::kZero1;
    bool round_robin = false;
    // In elements. A bucket closes at the larger of these, the second times the axis size.
    int64_t bucket_size = INT64_MAX;
    int64_t bucket_size_per_rank = 0;
    int64_t bucket_multiple = 128;
  };

  std::string name;
  std::vector<std::string> axes;
  Packing packing;
  Pattern shared_embedding;
  // Indices into SpecData::tensors, ascending and not empty.
  std::vector<int> members;
};

// A bare array with `name` in its name is the tensor that has `to` in that place.
struct Tie {
  std::string name;
  std::string to;
};

struct SpecData {
  struct Membership {
    int buffer = 0;
    int member = 0;
  };

  // All of size 1.
  std::vector<Mesh::Axis> axes = {
      {"pp", 1, false}, {"dp", 1, true}, {"ep", 1, true}, {"cp", 1, false}, {"tp", 1, false}};
  std::vector<GridAxis> expert_grid;
  std::map<int, Mesh> meshes;
  Numbering layers;
  Numbering experts;
  std::vector<Rule> rules;
  std::vector<Tie> ties;
  std::vector<FlatBuffer> flat;
  std::vector<Tensor> tensors;
  // Of each rule's `match`, and of each tie's `name`.
  PatternList rule_patterns;
  PatternList tie_patterns;
  // By name.
  absl::flat_hash_map<std::string, int> tensor_index;
  absl::flat_hash_map<std::string, int> flat_index;
  absl::flat_hash_map<std::string, Membership> memberships;

  // Whether the spec says anything about layout.
  bool HasRules() const {
    return !rules.empty() || layers.count > 0 || experts.count > 0 || !flat.empty();
  }
  // Null if there is none.
  const Rule* FindRule(absl::string_view name) const;
  const Tensor* FindTensor(absl::string_view name) const;
  // The name of the tensor that a bare array stands for.
  std::string Untie(const std::string& name) const;
};

}  // namespace ptc
