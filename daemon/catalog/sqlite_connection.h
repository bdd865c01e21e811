#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <variant>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "daemon/catalog/rules.h"

struct sqlite3;
struct sqlite3_stmt;

namespace ptc {

// One connection to an SQLite file, for one thread at a time. A call that waits in vain for
// another connection's lock fails with Unavailable after a few seconds.
class SqliteConnection {
 public:
  // Strings are bound as blobs, so they may hold any bytes and compare bytewise.
  using Arguments = std::initializer_list<std::variant<int64_t, std::string_view>>;

  class Row {
   public:
    explicit Row(sqlite3_stmt* statement) : statement_(statement) {}
    // 0 for null.
    int64_t Integer(int column) const;
    std::string Bytes(int column) const;

   private:
    sqlite3_stmt* statement_;
  };

  // The file must exist. `on_stall` is called repeatedly while a lock stays taken for much longer
  // than a transaction needs.
  static absl::StatusOr<std::unique_ptr<SqliteConnection>> Open(const std::string& path,
                                                                std::function<void()> on_stall);

  SqliteConnection(const SqliteConnection&) = delete;
  SqliteConnection& operator=(const SqliteConnection&) = delete;
  ~SqliteConnection();

  // Each runs one statement, which is compiled only once.
  absl::Status Run(const std::string& sql, Arguments arguments = {});
  absl::Status Query(const std::string& sql, Arguments arguments,
                     absl::FunctionRef<void(const Row&)> on_row);
  // The first column of the last row; 0 if there is no row.
  absl::StatusOr<int64_t> Integer(const std::string& sql, Arguments arguments = {});

  // Each runs `body` as a transaction, which is rolled back if it fails. Reads take no lock that
  // a writer needs.
  absl::Status Read(absl::FunctionRef<absl::Status()> body);
  absl::Status Write(absl::FunctionRef<absl::Status()> body);

  // Moves the write-ahead log into the file if writes have made it long. This waits for the
  // disk, but blocks no other connection.
  void TrimLog();

 private:
  SqliteConnection() = default;
  absl::Status Transact(const std::string& begin, absl::FunctionRef<absl::Status()> body);
  absl::Status Error() const;
  bool AwaitLock(int attempts);

  sqlite3* db_ = nullptr;
  std::string path_;
  std::function<void()> on_stall_;
  absl::flat_hash_map<std::string, sqlite3_stmt*> statements_;
  Deadline lock_deadline_;
  int log_pages_ = 0;
};

}  // namespace ptc
