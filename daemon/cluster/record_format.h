// Writes a job's record to the catalog and reads it back, with the lists of record/packing.h.
#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "daemon/catalog/catalog.h"
#include "daemon/cluster/membership.h"
#include "daemon/record/stored_job.h"

namespace ptc {

// Makes `transaction` write `job` in place of a record that has the lists `old`, and returns the
// new one's. It stays whole while the cluster has a daemon that could not unpack it.
absl::StatusOr<TextLists> PutRecord(const Membership& membership, v1::JobRecord job,
                                    const TextLists& old, Catalog::Transaction& transaction);

// Reads from the catalog only the lists that are not `known`. Null if one has gone since, because
// the record has been written again.
absl::StatusOr<std::optional<StoredJob>> DecodeRecord(Catalog& catalog, const Catalog::Entry& entry,
                                                      const TextLists& known);

}  // namespace ptc
