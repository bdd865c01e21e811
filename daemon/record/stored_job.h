#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "daemon/record/packing.h"
#include "ptc/v1/records.pb.h"

namespace ptc {

// A job's record as the catalog holds it.
struct StoredJob {
  // Rises with each write of the record. The revision alone falls when the catalog is restored.
  using Order = std::pair<int32_t, int64_t>;
  Order order() const { return {record.write_backs(), revision}; }

  v1::JobRecord record;
  int64_t revision = 0;
  // What the catalog has of it beside the record. `record` is whole.
  TextLists lists;
};

struct JobListing {
  // Sorted by name.
  std::vector<StoredJob> jobs;
  int64_t revision = 0;
};

}  // namespace ptc
