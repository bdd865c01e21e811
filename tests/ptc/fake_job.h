// A job whose nodes are lists of buffers. It uses ptc/ as a daemon does, and really copies bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "ptc/geometry/strided_copy.h"
#include "ptc/manifest/manifest.h"
#include "ptc/manifest/part.h"
#include "ptc/plan/planner.h"

namespace ptc {

// An array's elements, row-major, each as an unsigned number of the dtype's width.
struct Values {
  Dims shape;
  std::vector<uint64_t> elements;

  friend bool operator==(const Values&, const Values&) = default;
  friend std::ostream& operator<<(std::ostream& out, const Values& values);
};

using State = std::map<std::string, Values>;

struct SavedArray {
  Array array;
  std::vector<uint64_t> elements;
};

// A bare array of one dimension.
SavedArray Bare(const std::string& name, std::vector<uint64_t> elements, DType dtype = DType::kI32);

// "n0:0,n1:0,..."
std::string OneDeviceEach(int nodes, int first_node = 0);

class FakeJob {
 public:
  static absl::StatusOr<FakeJob> Create(const std::string& spec, const std::string& mesh,
                                        const std::string& devices);

  // Commits a snapshot, and forgets the one before. The manifest goes through its stored form.
  absl::Status Save(const std::function<std::vector<SavedArray>(int rank)>& arrays_of);
  // Saves on every rank what it would load.
  absl::Status SaveAgain();

  // Plans, runs the transfers, and takes the old nodes away. Fails if the plan breaks a promise.
  absl::StatusOr<Plan> Rescale(const std::string& mesh, const std::string& devices,
                               Placement placement = Placement::kBest);
  // For the next rescale and after.
  absl::Status ChangeSpec(const std::string& spec);
  void Lose(const std::string& node) { nodes_.erase(node); }

  // These read only the rank's own node. Without a rank, they read all nodes.
  absl::StatusOr<State> Load(std::optional<int> rank) const;
  absl::StatusOr<std::optional<Values>> Load(std::optional<int> rank, const Array& array) const;

  const Mesh& mesh() const { return mesh_; }
  const Manifest& manifest() const { return *manifest_; }

 private:
  using Bytes = std::vector<std::byte>;
  struct Stored {
    int tensor = 0;
    View view;
    std::shared_ptr<const Bytes> bytes;
    bool received = false;
  };

  FakeJob() = default;
  // Returns how many elements of the view's box the node lacks.
  int64_t Read(const std::vector<Stored>& node, int tensor, const View& target, Bytes& bytes) const;
  absl::StatusOr<Values> Fill(std::optional<int> rank, const Shard& shard) const;
  absl::Status Run(const Plan& plan);

  Spec spec_;
  Mesh mesh_;
  std::vector<Device> ranks_;
  std::optional<Manifest> manifest_;
  std::map<std::string, std::vector<Stored>> nodes_;
};

}  // namespace ptc
