#include "daemon/cluster/office.h"

#include "daemon/cluster/job_keys.h"
#include "ptc/status.h"

namespace ptc {

Office::Office(JobCatalog& catalog, const std::string& uid, Signal& changes)
    : catalog_(catalog),
      key_(CoordinatorKey(uid)),
      mirror_(catalog.keys(), key_, [&changes](const auto&) { changes.Raise(); }) {}

std::optional<JobCatalog::Coordinator> Office::Holder() {
  mirror_.Follow();
  const std::optional<Catalog::Entry> entry = mirror_.Find(key_);
  if (!entry) return std::nullopt;
  return JobCatalog::Coordinator{entry->value, entry->revision};
}

absl::StatusOr<JobCatalog::Coordinator> Office::Fill(const v1::JobRecord& job) {
  PTC_RETURN_IF_ERROR(catalog_.CheckMayElect(job));
  if (std::optional<JobCatalog::Coordinator> holder = Holder()) return *std::move(holder);
  PTC_ASSIGN_OR_RETURN(JobCatalog::Coordinator elected, catalog_.Elect(job));
  if (!Holder()) PTC_RETURN_IF_ERROR(mirror_.Refresh());
  return elected;
}

}  // namespace ptc
