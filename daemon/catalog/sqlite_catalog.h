#pragma once

#include <memory>
#include <string>

#include "daemon/catalog/catalog.h"

namespace ptc {

// How many revisions back a watch on SQLite may begin.
inline constexpr Catalog::Revision kSqliteHistoryRevisions = 4096;

// A catalog for any number of one user's processes on one machine, in the file `path` and three
// beside it (-wal, -shm and -bell). Creates them and their folders if needed.
//
// No process has a special role: whichever first notices that a lease has run out ends it. One that
// is frozen in the middle of a write holds up other writes, though not reads; no lease runs out
// while that lasts, and each then has its full life again.
absl::StatusOr<std::unique_ptr<Catalog>> OpenSqliteCatalog(const std::string& path);

}  // namespace ptc
