#include "daemon/catalog/sqlite_schema.h"

#include <sys/stat.h>

#include <array>
#include <cerrno>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "ptc/status.h"

namespace ptc {
namespace {

constexpr int64_t kApplicationId = 0x50544344;  // "PTCD"
constexpr int64_t kSchemaVersion = 1;

constexpr std::array kSchema = {
    // One row.
    "CREATE TABLE head (revision INTEGER NOT NULL)",
    "INSERT INTO head VALUES (1)",
    // The value comes last, so that reading the other columns does not walk through its pages.
    "CREATE TABLE entries (key BLOB PRIMARY KEY, revision INTEGER NOT NULL,"
    " lease INTEGER NOT NULL, value BLOB NOT NULL)",
    "CREATE INDEX entries_by_lease ON entries (lease) WHERE lease != 0",
    "CREATE TABLE changes (revision INTEGER, key BLOB, PRIMARY KEY (revision, key)) WITHOUT ROWID",
    // Times are on the steady clock, which has meaning only within one boot.
    "CREATE TABLE leases (id INTEGER PRIMARY KEY, boot BLOB NOT NULL, life_ns INTEGER NOT NULL,"
    " renewed_ns INTEGER NOT NULL)",
};

// Returns whether the file is empty. Call it within a transaction.
absl::StatusOr<bool> CheckFormat(SqliteConnection& db, const std::string& path) {
  PTC_ASSIGN_OR_RETURN(const int64_t tables, db.Integer("SELECT count(*) FROM sqlite_schema"));
  PTC_ASSIGN_OR_RETURN(const int64_t application, db.Integer("PRAGMA application_id"));
  PTC_ASSIGN_OR_RETURN(const int64_t version, db.Integer("PRAGMA user_version"));
  if (tables == 0 && application == 0) return true;
  if (application != kApplicationId) {
    return absl::FailedPreconditionError(
        absl::StrCat(path, " is another program's database, not a catalog"));
  }
  if (version > kSchemaVersion) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the catalog %s has format %d, and this ptcd knows formats up to %d; use a newer ptcd",
        path, version, kSchemaVersion));
  }
  return false;
}

absl::Status MakePrivate(const std::string& path) {
  for (const char* suffix : {"", "-wal", "-shm"}) {
    const std::string file = path + suffix;
    if (chmod(file.c_str(), 0600) != 0 && errno != ENOENT) {
      return absl::ErrnoToStatus(errno, absl::StrCat("cannot make ", file, " private"));
    }
  }
  return absl::OkStatus();
}

absl::Status TryToPrepare(SqliteConnection& db, const std::string& path) {
  bool empty = false;
  const auto check = [&]() -> absl::Status {
    PTC_ASSIGN_OR_RETURN(empty, CheckFormat(db, path));
    return absl::OkStatus();
  };
  PTC_RETURN_IF_ERROR(db.Read(check));
  PTC_RETURN_IF_ERROR(MakePrivate(path));
  // With a write-ahead log, readers and the writer do not wait for each other.
  std::string mode;
  PTC_RETURN_IF_ERROR(db.Query("PRAGMA journal_mode = WAL", {},
                               [&](const SqliteConnection::Row& row) { mode = row.Bytes(0); }));
  if (mode != "wal") {
    return absl::FailedPreconditionError(
        absl::StrCat("the catalog ", path, " must be on a local file system"));
  }
  if (!empty) return absl::OkStatus();
  return db.Write([&]() -> absl::Status {
    PTC_RETURN_IF_ERROR(check());
    if (!empty) return absl::OkStatus();
    for (const char* statement : kSchema) PTC_RETURN_IF_ERROR(db.Run(statement));
    PTC_RETURN_IF_ERROR(db.Run(absl::StrCat("PRAGMA application_id = ", kApplicationId)));
    return db.Run(absl::StrCat("PRAGMA user_version = ", kSchemaVersion));
  });
}

}  // namespace

absl::StatusOr<std::string> CreateCatalogFile(const std::string& path) {
  const std::string failure = absl::StrCat("cannot create the catalog ", path);
  std::error_code error;
  const std::filesystem::path file = std::filesystem::absolute(path, error);
  if (!error) std::filesystem::create_directories(file.parent_path(), error);
  if (error) return absl::ErrnoToStatus(error.value(), failure);
  // Not open(): closing any descriptor of the file would drop this process's SQLite locks on it.
  if (mknod(file.c_str(), S_IFREG | 0600, 0) != 0 && errno != EEXIST) {
    return absl::ErrnoToStatus(errno, failure);
  }
  std::string resolved = std::filesystem::canonical(file, error);
  if (error) return absl::ErrnoToStatus(error.value(), failure);
  if (!std::filesystem::is_regular_file(resolved, error)) {
    return absl::FailedPreconditionError(absl::StrCat("the catalog ", path, " is not a file"));
  }
  return resolved;
}

absl::Status PrepareCatalogFile(SqliteConnection& db, const std::string& path) {
  // When processes switch to WAL at once, SQLite fails all but one without waiting for the lock.
  const Deadline deadline = DeadlineIn(absl::Seconds(10));
  while (true) {
    absl::Status status = TryToPrepare(db, path);
    if (!absl::IsUnavailable(status) || TimeLeft(deadline) <= absl::ZeroDuration()) return status;
    absl::SleepFor(absl::Milliseconds(2));
  }
}

}  // namespace ptc
