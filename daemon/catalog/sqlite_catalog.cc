#include "daemon/catalog/sqlite_catalog.h"

#include <algorithm>
#include <fstream>
#include <limits>
#include <utility>
#include <vector>

#include "absl/random/random.h"
#include "absl/synchronization/mutex.h"
#include "daemon/catalog/change_signal.h"
#include "daemon/catalog/rules.h"
#include "daemon/catalog/sqlite_connection.h"
#include "daemon/catalog/sqlite_schema.h"
#include "ptc/status.h"

namespace ptc {
namespace {

using Revision = Catalog::Revision;
using Row = SqliteConnection::Row;

constexpr size_t kMaxIdleConnections = 8;
// A watch looks again this often without a ring: a lease may have run out, or a writer may have
// died between its commit and its ring.
constexpr absl::Duration kRecheck = absl::Milliseconds(250);

int64_t NowNs() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

absl::StatusOr<std::string> BootId() {
  constexpr char kPath[] = "/proc/sys/kernel/random/boot_id";
  std::string id;
  if (std::ifstream(kPath) >> id) return id;
  return absl::FailedPreconditionError(absl::StrCat("the SQLite catalog needs to read ", kPath));
}

// An upper bound for the keys that start with `prefix`.
std::string KeysEnd(const std::string& prefix) {
  std::string end = PrefixEnd(prefix);
  if (end.empty()) end.assign(kMaxKeyBytes + 1, '\xff');
  return end;
}

absl::StatusOr<Revision> Head(SqliteConnection& db) {
  return db.Integer("SELECT revision FROM head");
}

// Collects the writes of one revision, within a write transaction.
class Edit {
 public:
  Edit(SqliteConnection& db, Revision head) : db_(db), next_(head + 1) {}

  absl::Status Put(const Catalog::Put& put) {
    if (put.lease != 0) {
      PTC_ASSIGN_OR_RETURN(const bool live,
                           db_.Integer("SELECT 1 FROM leases WHERE id = ?", {put.lease}));
      if (!live) return LeaseEndedError();
    }
    keys_.push_back(put.key);
    return db_.Run("REPLACE INTO entries VALUES (?, ?, ?, ?)",
                   {put.key, next_, put.lease, put.value});
  }

  absl::Status Delete(const Catalog::Delete& deletion) {
    const std::string end = deletion.prefix ? KeysEnd(deletion.key) : deletion.key + '\0';
    return Remove("DELETE FROM entries WHERE key >= ? AND key < ? RETURNING key",
                  {deletion.key, end});
  }

  absl::Status EndLease(Catalog::LeaseId lease) {
    PTC_RETURN_IF_ERROR(db_.Run("DELETE FROM leases WHERE id = ?", {lease}));
    return Remove("DELETE FROM entries WHERE lease = ? AND lease != 0 RETURNING key", {lease});
  }

  bool changed() const { return !keys_.empty(); }

  // Returns the catalog's revision, which is new only if a key has changed.
  absl::StatusOr<Revision> Finish() {
    if (!changed()) return next_ - 1;
    for (const std::string& key : keys_) {
      PTC_RETURN_IF_ERROR(db_.Run("INSERT INTO changes VALUES (?, ?)", {next_, key}));
    }
    PTC_RETURN_IF_ERROR(
        db_.Run("DELETE FROM changes WHERE revision <= ?", {next_ - kSqliteHistoryRevisions}));
    PTC_RETURN_IF_ERROR(db_.Run("UPDATE head SET revision = ?", {next_}));
    return next_;
  }

 private:
  absl::Status Remove(const std::string& sql, SqliteConnection::Arguments arguments) {
    return db_.Query(sql, arguments, [&](const Row& row) { keys_.push_back(row.Bytes(0)); });
  }

  SqliteConnection& db_;
  const Revision next_;
  std::vector<std::string> keys_;
};

class SqliteCatalog final : public Catalog {
 public:
  SqliteCatalog(std::string path, std::string boot, std::unique_ptr<ChangeSignal> change_signal)
      : path_(std::move(path)), boot_(std::move(boot)), change_signal_(std::move(change_signal)) {}

  absl::StatusOr<std::optional<Entry>> Get(const std::string& key) override {
    PTC_ASSIGN_OR_RETURN(Listing listing, Range(key, key + '\0'));
    if (listing.entries.empty()) return std::nullopt;
    return std::move(listing.entries.front());
  }

  absl::StatusOr<Listing> List(const std::string& prefix) override {
    return Range(prefix, KeysEnd(prefix));
  }

  absl::StatusOr<std::optional<Revision>> Commit(const Transaction& transaction) override {
    PTC_RETURN_IF_ERROR(CheckTransaction(transaction));
    PTC_ASSIGN_OR_RETURN(const Loan db, Borrow());
    bool holds = true;
    const auto apply = [&](Edit& edit) -> absl::Status {
      for (const Condition& condition : transaction.conditions) {
        PTC_ASSIGN_OR_RETURN(
            const Revision revision,
            db->Integer("SELECT revision FROM entries WHERE key = ?", {condition.key}));
        holds = revision == condition.revision;
        if (!holds) return absl::OkStatus();
      }
      for (const Put& put : transaction.puts) PTC_RETURN_IF_ERROR(edit.Put(put));
      for (const Delete& deletion : transaction.deletes) PTC_RETURN_IF_ERROR(edit.Delete(deletion));
      return absl::OkStatus();
    };
    PTC_ASSIGN_OR_RETURN(const Revision revision, Write(*db, apply));
    return holds ? std::optional(revision) : std::nullopt;
  }

  absl::StatusOr<LeaseId> GrantLease(absl::Duration ttl) override {
    PTC_ASSIGN_OR_RETURN(const Loan db, Borrow());
    const auto lease =
        absl::Uniform<LeaseId>(absl::BitGen(), 1, std::numeric_limits<LeaseId>::max());
    const auto insert = [&](Edit&) {
      return db->Run("INSERT INTO leases VALUES (?, ?, ?, ?)",
                     {lease, boot_, absl::ToInt64Nanoseconds(LeaseLife(ttl)), NowNs()});
    };
    PTC_RETURN_IF_ERROR(Write(*db, insert).status());
    return lease;
  }

  absl::Status RenewLease(LeaseId lease) override {
    PTC_ASSIGN_OR_RETURN(const Loan db, Borrow());
    const auto renew = [&](Edit&) -> absl::Status {
      PTC_ASSIGN_OR_RETURN(const bool live,
                           db->Integer("UPDATE leases SET renewed_ns = ? WHERE id = ? RETURNING 1",
                                       {NowNs(), lease}));
      return live ? absl::OkStatus() : LeaseEndedError();
    };
    return Write(*db, renew).status();
  }

  absl::Status RevokeLease(LeaseId lease) override {
    PTC_ASSIGN_OR_RETURN(const Loan db, Borrow());
    return Write(*db, [&](Edit& edit) { return edit.EndLease(lease); }).status();
  }

  absl::StatusOr<Changes> Watch(const std::string& prefix, Revision after,
                                absl::Duration timeout) override {
    const Deadline deadline = DeadlineIn(timeout);
    const std::string end = KeysEnd(prefix);
    while (true) {
      // Read before the query, so that a commit after the query ends the wait.
      const uint32_t rings = change_signal_->rings();
      PTC_ASSIGN_OR_RETURN(Changes changes, ChangesAfter(prefix, end, after));
      const absl::Duration left = TimeLeft(deadline);
      if (!changes.entries.empty() || left <= absl::ZeroDuration()) return changes;
      after = changes.revision;
      change_signal_->Wait(rings, std::min(left, kRecheck));
    }
  }

 private:
  struct GiveBack {
    void operator()(SqliteConnection* connection) const {
      std::unique_ptr<SqliteConnection> owned(connection);
      const absl::MutexLock lock(&catalog->mutex_);
      if (catalog->idle_.size() < kMaxIdleConnections) catalog->idle_.push_back(std::move(owned));
    }
    SqliteCatalog* catalog;
  };
  using Loan = std::unique_ptr<SqliteConnection, GiveBack>;

  // Each call has a connection of its own, so that none queues behind a writer that is locked out.
  // Leases that have run out are ended first, so that no call sees their keys.
  absl::StatusOr<Loan> Borrow() {
    std::unique_ptr<SqliteConnection> connection;
    {
      const absl::MutexLock lock(&mutex_);
      if (!idle_.empty()) {
        connection = std::move(idle_.back());
        idle_.pop_back();
      }
    }
    if (connection == nullptr) {
      PTC_ASSIGN_OR_RETURN(connection, SqliteConnection::Open(path_, [this] {
                             change_signal_->set_stalled_ns(NowNs());
                           }));
    }
    Loan db(connection.release(), GiveBack{this});
    PTC_RETURN_IF_ERROR(EndExpiredLeases(*db));
    return db;
  }

  absl::StatusOr<std::vector<LeaseId>> ExpiredLeases(SqliteConnection& db) const {
    // Nobody can renew during a stall, so a lease's life counts from the last one.
    int64_t stalled_ns = change_signal_->stalled_ns();
    const int64_t now_ns = NowNs();
    if (stalled_ns > now_ns) stalled_ns = 0;  // It dates from another boot.
    std::vector<LeaseId> leases;
    PTC_RETURN_IF_ERROR(db.Query(
        "SELECT id FROM leases WHERE boot != ? OR max(renewed_ns, ?) + life_ns <= ?",
        {boot_, stalled_ns, now_ns}, [&](const Row& row) { leases.push_back(row.Integer(0)); }));
    return leases;
  }

  absl::Status EndExpiredLeases(SqliteConnection& db) {
    PTC_ASSIGN_OR_RETURN(std::vector<LeaseId> leases, ExpiredLeases(db));
    if (leases.empty()) return absl::OkStatus();
    const auto end = [&](Edit& edit) -> absl::Status {
      // Some may have been renewed while this waited for the lock.
      PTC_ASSIGN_OR_RETURN(leases, ExpiredLeases(db));
      for (const LeaseId lease : leases) PTC_RETURN_IF_ERROR(edit.EndLease(lease));
      return absl::OkStatus();
    };
    absl::Status status = Write(db, end).status();
    if (status.ok()) return status;
    // If that wait was a stall, it has given the leases more time.
    PTC_ASSIGN_OR_RETURN(leases, ExpiredLeases(db));
    return leases.empty() ? absl::OkStatus() : status;
  }

  absl::StatusOr<Revision> Write(SqliteConnection& db,
                                 absl::FunctionRef<absl::Status(Edit&)> body) {
    Revision revision = 0;
    bool changed = false;
    const absl::Status status = db.Write([&]() -> absl::Status {
      PTC_ASSIGN_OR_RETURN(const Revision head, Head(db));
      Edit edit(db, head);
      PTC_RETURN_IF_ERROR(body(edit));
      changed = edit.changed();
      PTC_ASSIGN_OR_RETURN(revision, edit.Finish());
      return absl::OkStatus();
    });
    // Nobody can renew a lease on a full disk either, and reads would fail once one had to be
    // ended.
    if (absl::IsResourceExhausted(status)) change_signal_->set_stalled_ns(NowNs());
    PTC_RETURN_IF_ERROR(status);
    if (changed) change_signal_->Ring();
    db.TrimLog();
    return revision;
  }

  absl::StatusOr<Listing> Range(const std::string& begin, const std::string& end) {
    PTC_ASSIGN_OR_RETURN(const Loan db, Borrow());
    Listing listing;
    PTC_RETURN_IF_ERROR(db->Read([&]() -> absl::Status {
      PTC_ASSIGN_OR_RETURN(listing.revision, Head(*db));
      return db->Query(
          "SELECT key, value, revision FROM entries WHERE key >= ? AND key < ? ORDER BY key",
          {begin, end}, [&](const Row& row) {
            listing.entries.push_back({row.Bytes(0), row.Bytes(1), row.Integer(2)});
          });
    }));
    return listing;
  }

  absl::StatusOr<Changes> ChangesAfter(const std::string& begin, const std::string& end,
                                       Revision after) {
    PTC_ASSIGN_OR_RETURN(const Loan db, Borrow());
    Changes changes;
    PTC_RETURN_IF_ERROR(db->Read([&]() -> absl::Status {
      PTC_ASSIGN_OR_RETURN(changes.revision, Head(*db));
      if (after > changes.revision || after < changes.revision - kSqliteHistoryRevisions) {
        return HistoryGoneError(after);
      }
      return db->Query(
          "SELECT key, coalesce(value, x''), coalesce(revision, 0) FROM"
          " (SELECT DISTINCT key FROM changes WHERE revision > ? AND key >= ? AND key < ?)"
          " LEFT JOIN entries USING (key) ORDER BY key",
          {after, begin, end}, [&](const Row& row) {
            changes.entries.push_back({row.Bytes(0), row.Bytes(1), row.Integer(2)});
          });
    }));
    return changes;
  }

  const std::string path_;
  const std::string boot_;
  const std::unique_ptr<ChangeSignal> change_signal_;
  absl::Mutex mutex_;
  std::vector<std::unique_ptr<SqliteConnection>> idle_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::StatusOr<std::unique_ptr<Catalog>> OpenSqliteCatalog(const std::string& path) {
  PTC_ASSIGN_OR_RETURN(std::string boot, BootId());
  PTC_ASSIGN_OR_RETURN(std::string file, CreateCatalogFile(path));
  PTC_ASSIGN_OR_RETURN(const auto db, SqliteConnection::Open(file, [] {}));
  PTC_RETURN_IF_ERROR(PrepareCatalogFile(*db, file));
  PTC_ASSIGN_OR_RETURN(std::unique_ptr<ChangeSignal> change_signal,
                       ChangeSignal::Open(file + "-bell"));
  return std::make_unique<SqliteCatalog>(std::move(file), std::move(boot),
                                         std::move(change_signal));
}

}  // namespace ptc
