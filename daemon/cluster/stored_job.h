#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "daemon/catalog/catalog.h"
#include "ptc/v1/records.pb.h"

namespace ptc {

// A job's record as the catalog holds it.
struct StoredJob {
  // Rises with each write of the record. The revision alone falls when the catalog is restored.
  using Order = std::pair<int32_t, Catalog::Revision>;
  Order order() const { return {record.write_backs(), revision}; }

  v1::JobRecord record;
  Catalog::Revision revision = 0;
};

struct JobListing {
  // Sorted by name.
  std::vector<StoredJob> jobs;
  Catalog::Revision revision = 0;
};

}  // namespace ptc
