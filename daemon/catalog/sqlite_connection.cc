#include "daemon/catalog/sqlite_connection.h"

#include <algorithm>
#include <cerrno>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "ptc/status.h"
#include <sqlite3.h>

namespace ptc {
namespace {

constexpr absl::Duration kLockTimeout = absl::Seconds(3);
constexpr absl::Duration kStall = absl::Milliseconds(250);
constexpr int kMaxLogPages = 1000;

}  // namespace

int64_t SqliteConnection::Row::Integer(int column) const {
  return sqlite3_column_int64(statement_, column);
}

std::string SqliteConnection::Row::Bytes(int column) const {
  const auto* bytes = static_cast<const char*>(sqlite3_column_blob(statement_, column));
  return bytes == nullptr ? "" : std::string(bytes, sqlite3_column_bytes(statement_, column));
}

absl::StatusOr<std::unique_ptr<SqliteConnection>> SqliteConnection::Open(
    const std::string& path, std::function<void()> on_stall) {
  std::unique_ptr<SqliteConnection> connection(new SqliteConnection);
  connection->path_ = path;
  connection->on_stall_ = std::move(on_stall);
  if (sqlite3_open_v2(path.c_str(), &connection->db_, SQLITE_OPEN_READWRITE | SQLITE_OPEN_NOMUTEX,
                      nullptr) != SQLITE_OK) {
    return connection->Error();
  }
  sqlite3_busy_handler(
      connection->db_,
      [](void* self, int attempts) -> int {
        return static_cast<SqliteConnection*>(self)->AwaitLock(attempts);
      },
      connection.get());
  // This replaces the automatic checkpoint, which would come between a commit and its signal.
  sqlite3_wal_hook(
      connection->db_,
      [](void* self, sqlite3*, const char*, int pages) {
        static_cast<SqliteConnection*>(self)->log_pages_ = pages;
        return SQLITE_OK;
      },
      connection.get());
  // No commit waits for the disk while it holds the write lock. A power cut may then undo the last
  // commits, but it also ends every process and arena that knew of them.
  PTC_RETURN_IF_ERROR(connection->Run("PRAGMA synchronous = NORMAL"));
  PTC_RETURN_IF_ERROR(connection->Run("PRAGMA journal_size_limit = 16777216"));
  return connection;
}

SqliteConnection::~SqliteConnection() {
  for (const auto& [sql, statement] : statements_) sqlite3_finalize(statement);
  sqlite3_close(db_);
}

absl::Status SqliteConnection::Query(const std::string& sql, Arguments arguments,
                                     absl::FunctionRef<void(const Row&)> on_row) {
  sqlite3_stmt*& compiled = statements_[sql];
  if (compiled == nullptr &&
      sqlite3_prepare_v2(db_, sql.c_str(), -1, &compiled, nullptr) != SQLITE_OK) {
    return Error();
  }
  sqlite3_stmt* const statement = compiled;
  const absl::Cleanup reset = [statement] {
    sqlite3_reset(statement);
    sqlite3_clear_bindings(statement);
  };
  int index = 0;
  for (const auto& argument : arguments) {
    const auto* bytes = std::get_if<std::string_view>(&argument);
    // A null pointer would bind SQL's null.
    const int result =
        bytes == nullptr
            ? sqlite3_bind_int64(statement, ++index, std::get<int64_t>(argument))
            : sqlite3_bind_blob64(statement, ++index, bytes->empty() ? "" : bytes->data(),
                                  bytes->size(), SQLITE_STATIC);
    if (result != SQLITE_OK) return Error();
  }
  int result = 0;
  while ((result = sqlite3_step(statement)) == SQLITE_ROW) on_row(Row(statement));
  return result == SQLITE_DONE ? absl::OkStatus() : Error();
}

absl::Status SqliteConnection::Run(const std::string& sql, Arguments arguments) {
  return Query(sql, arguments, [](const Row&) {});
}

absl::StatusOr<int64_t> SqliteConnection::Integer(const std::string& sql, Arguments arguments) {
  int64_t value = 0;
  PTC_RETURN_IF_ERROR(Query(sql, arguments, [&](const Row& row) { value = row.Integer(0); }));
  return value;
}

absl::Status SqliteConnection::Read(absl::FunctionRef<absl::Status()> body) {
  return Transact("BEGIN", body);
}

absl::Status SqliteConnection::Write(absl::FunctionRef<absl::Status()> body) {
  return Transact("BEGIN IMMEDIATE", body);
}

void SqliteConnection::TrimLog() {
  // If this fails, the next write tries again.
  if (std::exchange(log_pages_, 0) >= kMaxLogPages) sqlite3_wal_checkpoint(db_, nullptr);
}

absl::Status SqliteConnection::Transact(const std::string& begin,
                                        absl::FunctionRef<absl::Status()> body) {
  PTC_RETURN_IF_ERROR(Run(begin));
  absl::Status status = body();
  if (status.ok()) status = Run("COMMIT");
  // After some errors SQLite has rolled back by itself.
  if (sqlite3_get_autocommit(db_) == 0) status.Update(Run("ROLLBACK"));
  return status;
}

absl::Status SqliteConnection::Error() const {
  const std::string message = absl::StrCat("catalog ", path_, ": ", sqlite3_errmsg(db_));
  const int code = sqlite3_errcode(db_);
  const int system_error =
      code == SQLITE_IOERR || code == SQLITE_CANTOPEN ? sqlite3_system_errno(db_) : 0;
  if (code == SQLITE_FULL || system_error == ENOSPC || system_error == EDQUOT) {
    return absl::ResourceExhaustedError(absl::StrCat("catalog ", path_, ": the disk is full"));
  }
  switch (code) {
    case SQLITE_BUSY:
      return absl::UnavailableError(absl::StrCat(message, "; a process using it may be frozen"));
    case SQLITE_CANTOPEN:
    case SQLITE_NOTADB:
    case SQLITE_READONLY:
      return absl::FailedPreconditionError(message);
    case SQLITE_CORRUPT:
      return absl::DataLossError(message);
    case SQLITE_ERROR:
      return absl::InternalError(message);
    default:
      return absl::UnavailableError(message);
  }
}

// SQLite's own handler sleeps for up to 100 ms, a thousand times the length of a transaction.
bool SqliteConnection::AwaitLock(int attempts) {
  if (attempts == 0) lock_deadline_ = DeadlineIn(kLockTimeout);
  const absl::Duration waited = kLockTimeout - TimeLeft(lock_deadline_);
  if (waited >= kStall) on_stall_();
  if (waited >= kLockTimeout) return false;
  absl::SleepFor(std::clamp(waited / 8, absl::Microseconds(50), absl::Milliseconds(5)));
  return true;
}

}  // namespace ptc
