#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/types/span.h"
#include "ptc/layout/devices.h"
#include "ptc/v1/records.pb.h"

namespace ptc {

// Where a generation's ranks are.
struct Ranks {
  // The ranks on that node, rising.
  absl::Span<const int> On(const std::string& node) const;

  // By rank.
  std::vector<Device> devices;
  // In order of their first rank.
  std::vector<std::string> nodes;
  absl::flat_hash_map<std::string, std::vector<int>> by_node;
};

// `devices` is a field of a job's record, and so was checked when it was written. Empty gives no
// ranks. Long lists are remembered, so that asking often is cheap. Thread-safe.
std::shared_ptr<const Ranks> RanksOf(const std::string& devices);
// Of the current generation.
std::shared_ptr<const Ranks> RanksOf(const v1::JobRecord& job);

}  // namespace ptc
