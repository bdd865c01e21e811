#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "daemon/catalog/sqlite_connection.h"

namespace ptc {

// Creates the file and its folders if they are missing. Returns its path without symbolic links,
// which is the same in all processes.
absl::StatusOr<std::string> CreateCatalogFile(const std::string& path);

// Gives an empty file its tables, and makes the file private to its owner. Any number of processes
// may do so at once. Fails with FailedPrecondition, and changes nothing, if the file is something
// else or has a newer format.
absl::Status PrepareCatalogFile(SqliteConnection& db, const std::string& path);

}  // namespace ptc
