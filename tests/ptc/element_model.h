// A slow and obvious model of layouts and plans. It numbers every element, cuts lists of numbers,
// and tries every order of the nodes. It shares no geometry with ptc/.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "tests/ptc/fake_job.h"

namespace ptc::model {

// Axis sizes by name.
using Sizes = std::map<std::string, int>;

struct Split {
  std::vector<std::string> axes;
  int dim = 0;
  std::vector<int> sections;
  int unit = 1;
  int groups = 0;
  int pad = 0;
  bool replicate = false;
};

// Each has a rule of its own.
struct Tensor {
  std::string name;
  DType dtype = DType::kI32;
  Dims shape;
  // Elements are numbered from here. 0 is padding that no snapshot keeps.
  uint64_t first_number = 1;
  std::optional<int> layer;
  std::optional<int> expert;
  std::vector<int> stages;
  std::vector<Split> splits;
  bool transpose = false;
  bool in_buffer = false;
  bool shared_embedding = false;
};

struct Spec {
  std::vector<std::string> axis_order = {"pp", "dp", "ep", "cp", "tp"};
  int layers = 1;
  int chunks = 1;
  int experts = 1;
  // Experts use the axes edp, eep (the size of ep) and etp (that of cp).
  bool expert_grid = false;
  // Of the one flat buffer, "flat", if any tensor is in it.
  std::string style = "zero1";
  std::vector<std::string> buffer_axes = {"dp"};
  bool round_robin = false;
  int bucket_size = 1;
  int bucket_multiple = 1;
  std::vector<Tensor> tensors;

  std::string ToJson() const;
  // The rank's arrays, with each element's number.
  State NumbersOf(const Sizes& mesh, int rank) const;
  const Tensor& TensorOf(uint64_t number) const;
  DType DTypeOf(const std::string& array) const;
};

std::string ToString(const Sizes& mesh);

using Numbers = std::set<uint64_t>;

// What the nodes hold and the ranks want.
struct Change {
  const Spec* spec = nullptr;
  std::map<std::string, Numbers> held;
  std::vector<Numbers> wanted;

  int64_t BytesOf(const Numbers& numbers) const;
  // What each node must receive if rank r runs on `ranks[r]`.
  std::map<std::string, int64_t> Missing(const std::vector<Device>& ranks) const;
  int64_t Cost(const std::vector<Device>& ranks) const;
  // Over all orders of whole nodes.
  int64_t LeastCost(const std::vector<Device>& devices) const;
};

class Generator {
 public:
  explicit Generator(uint64_t seed) : random_(seed) {}

  int Between(int low, int high);
  bool OneIn(int count) { return Between(1, count) == 1; }

  Spec NewSpec();
  // Other rules for the same tensors.
  Spec NewRules(Spec spec);
  Sizes NewMesh();
  // Nodes of equal or unequal sizes, each listed in one run.
  std::vector<Device> NewDevices(int count);

 private:
  void ChooseRule(const Spec& spec, Tensor& tensor);
  void ChooseDetails(int64_t size, Split& split);

  std::mt19937_64 random_;
};

int CountRanks(const Sizes& mesh);

}  // namespace ptc::model
