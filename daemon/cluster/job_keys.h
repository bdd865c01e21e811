// Where the catalog holds what job_catalog.h lists.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "daemon/catalog/catalog.h"

namespace ptc {

inline constexpr char kJobsPrefix[] = "ptc/jobs/";
inline constexpr char kClaimsKey[] = "ptc/claims";

// Of a key under kJobsPrefix.
inline std::string JobName(const std::string& key) { return key.substr(sizeof(kJobsPrefix) - 1); }
// Written with a job, and left when it is deleted: a catalog without it has never had the job.
std::string CreatedKey(const std::string& uid);
std::string DataPrefix(const std::string& uid);
std::string CoordinatorKey(const std::string& uid);
std::string BlobPrefix(const std::string& uid, const std::string& hash);

// Stores content of any size, in pieces under a prefix.
absl::Status WriteBlob(Catalog& catalog, const std::string& prefix, const std::string& content);
// Fails with DataLoss if it is missing, or its ContentHash is not `hash`.
absl::StatusOr<std::string> ReadBlob(Catalog& catalog, const std::string& prefix,
                                     const std::string& hash);

}  // namespace ptc
