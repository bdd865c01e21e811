#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "daemon/base/signal.h"
#include "daemon/cluster/catalog_mirror.h"
#include "daemon/cluster/job_catalog.h"

namespace ptc {

// Who coordinates one job, as far as this node knows. From its first use on it watches the catalog,
// so that asking again costs no read. It may be a moment behind, which is safe: the catalog refuses
// the writes of a term that is over. Thread-safe.
class Office {
 public:
  // Raises `changes` when a term begins or ends.
  Office(JobCatalog& catalog, const std::string& uid, Signal& changes);

  // Null if the office is vacant, or has yet to be read. Never waits.
  std::optional<JobCatalog::Coordinator> Holder();
  // The holder. If there is none, this node stands for election.
  absl::StatusOr<JobCatalog::Coordinator> Fill(const v1::JobRecord& job);

  // Whether either has been called.
  bool followed() const { return mirror_.followed(); }
  // As in CatalogMirror.
  void Close() { mirror_.Close(); }

 private:
  JobCatalog& catalog_;
  const std::string key_;
  CatalogMirror mirror_;
};

}  // namespace ptc
