// model::Generator.

#include <algorithm>
#include <array>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "tests/ptc/element_model.h"

namespace ptc::model {

int Generator::Between(int low, int high) { return low + random_() % (high - low + 1); }

Spec Generator::NewSpec() {
  Spec spec{.layers = Between(1, 6), .experts = Between(1, 5)};
  const auto any_dtype = [&] {
    return static_cast<DType>(Between(0, static_cast<int>(DType::kU64)));
  };
  const DType usual = any_dtype();
  uint64_t next_number = 1;
  for (int index = Between(1, 6); index > 0; --index) {
    Tensor tensor{absl::StrCat("t", index), OneIn(3) ? any_dtype() : usual, {}, next_number};
    const int dimensions = OneIn(10) ? 0 : Between(1, 3);
    for (int dim = 0; dim < dimensions; ++dim) {
      tensor.shape.push_back(OneIn(40) ? 0 : Between(1, dimensions == 3 ? 6 : 12));
    }
    if (!OneIn(3))
      absl::StrAppend(&tensor.name, "_l", tensor.layer.emplace(Between(0, spec.layers - 1)));
    if (OneIn(4))
      absl::StrAppend(&tensor.name, "_e", tensor.expert.emplace(Between(0, spec.experts - 1)));
    next_number += Volume(tensor.shape);
    spec.tensors.push_back(tensor);
  }
  return NewRules(spec);
}

Spec Generator::NewRules(Spec spec) {
  if (OneIn(4)) std::shuffle(spec.axis_order.begin(), spec.axis_order.end(), random_);
  spec.chunks = OneIn(3) ? Between(1, spec.layers) : 1;
  spec.expert_grid = OneIn(2);
  spec.style = std::array{"zero1", "zero3", "megatron"}[Between(0, 2)];
  spec.buffer_axes = {"dp"};
  if (OneIn(3)) spec.buffer_axes.emplace_back("cp");
  spec.round_robin = spec.style == "zero1" && OneIn(2);
  spec.bucket_size = Between(1, 200);
  spec.bucket_multiple = OneIn(4) ? 128 : Between(1, 8);
  const bool flat = OneIn(3);
  for (Tensor& tensor : spec.tensors) {
    tensor.in_buffer = flat && !OneIn(4) && tensor.dtype == spec.tensors[0].dtype &&
                       !(tensor.expert && spec.expert_grid);
    tensor.shared_embedding = OneIn(5);
    ChooseRule(spec, tensor);
  }
  return spec;
}

void Generator::ChooseRule(const Spec& spec, Tensor& tensor) {
  tensor.transpose = OneIn(5);
  tensor.stages.clear();
  while (OneIn(4)) tensor.stages.push_back(Between(-1, 2));

  std::vector<std::string> axes = {"dp", "ep", "cp", "tp"};
  if (tensor.expert) std::erase(axes, "ep");
  if (tensor.expert && spec.expert_grid) axes = {"edp", "etp"};
  for (const std::string& axis : spec.buffer_axes) {
    if (tensor.in_buffer) std::erase(axes, axis);
  }
  std::shuffle(axes.begin(), axes.end(), random_);
  tensor.splits.clear();
  std::set<int> cut_dims;
  for (const std::string& axis : axes) {
    if (OneIn(3)) continue;
    if (!tensor.splits.empty() && OneIn(5)) {
      tensor.splits.back().axes.push_back(axis);
      continue;
    }
    Split split{{axis}, Between(0, std::max<int>(tensor.shape.size(), 1) - 1)};
    split.replicate = OneIn(5);
    // Only the first cut of a dimension knows its size.
    if (!tensor.shape.empty() && cut_dims.insert(split.dim).second) {
      ChooseDetails(tensor.shape[split.dim], split);
    } else if (OneIn(6)) {
      split.pad = Between(1, 3);
    }
    tensor.splits.push_back(split);
  }
}

void Generator::ChooseDetails(int64_t size, Split& split) {
  if (OneIn(6)) {
    split.unit = Between(1, 2);
    split.pad = split.unit * Between(1, 3);
    return;
  }
  const int step = std::gcd<int>(size, Between(1, 4));
  if (OneIn(2)) split.unit = step;
  if (size == 0 || OneIn(2)) return;
  for (int left = size / step; left > 0; left -= split.sections.back() / step) {
    split.sections.push_back(Between(1, left) * step);
  }
  if (OneIn(2)) split.groups = step;
}

Sizes Generator::NewMesh() {
  constexpr int kMostRanks = 24;
  while (true) {
    Sizes mesh = {{"pp", OneIn(2) ? Between(2, 4) : 1},
                  {"dp", Between(1, 4)},
                  {"ep", OneIn(4) ? Between(2, 3) : 1},
                  {"cp", OneIn(4) ? 2 : 1},
                  {"tp", Between(1, 4)}};
    if (CountRanks(mesh) <= kMostRanks) return mesh;
  }
}

std::vector<Device> Generator::NewDevices(int count) {
  constexpr int kMostNodes = 8;
  int nodes = Between(1, std::min(count, kMostNodes));
  const bool equal = !OneIn(3);
  while (equal && count % nodes != 0) nodes = Between(1, std::min(count, kMostNodes));
  std::vector<int> sizes(nodes, equal ? count / nodes : 1);
  for (int left = count - nodes; !equal && left > 0; --left) ++sizes[Between(0, nodes - 1)];
  std::vector<int> names(nodes + Between(0, 2));
  std::iota(names.begin(), names.end(), 0);
  std::shuffle(names.begin(), names.end(), random_);
  std::vector<Device> devices;
  for (int node = 0; node < nodes; ++node) {
    for (int index = 0; index < sizes[node]; ++index) {
      devices.push_back({absl::StrCat("n", names[node]), index});
    }
  }
  return devices;
}

}  // namespace ptc::model
