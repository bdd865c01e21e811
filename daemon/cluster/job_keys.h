// Where the catalog holds what job_catalog.h lists.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "daemon/catalog/catalog.h"

namespace ptc {

inline constexpr char kJobsPrefix[] = "ptc/jobs/";
inline constexpr char kClaimsKey[] = "ptc/claims";

// Written with a job, and left when it is deleted: a catalog without it has never had the job.
std::string CreatedKey(const std::string& uid);
std::string DataPrefix(const std::string& uid);
std::string CoordinatorKey(const std::string& uid);
std::string BlobPrefix(const std::string& uid, const std::string& hash);

// Stores content of any size, in pieces. `hash` is its ContentHash.
absl::Status WriteBlob(Catalog& catalog, const std::string& uid, const std::string& hash,
                       const std::string& content);
// Fails with DataLoss if it is missing or damaged.
absl::StatusOr<std::string> ReadBlob(Catalog& catalog, const std::string& uid,
                                     const std::string& hash);

}  // namespace ptc
