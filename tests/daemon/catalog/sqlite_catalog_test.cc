// The SQLite back end's file, and many processes on it.
#include "daemon/catalog/sqlite_catalog.h"

#include <fstream>
#include <iostream>
#include <list>

#include "daemon/catalog/change_signal.h"
#include "daemon/catalog/sqlite_connection.h"
#include "tests/child_process.h"
#include "tests/daemon/catalog/catalog_calls.h"
#include "tests/temp_dir.h"

namespace ptc {
namespace {

namespace fs = std::filesystem;
using ::absl::StatusCode;
using ::testing::ElementsAre;

constexpr fs::perms kPrivate = fs::perms::owner_read | fs::perms::owner_write;

int ExitStatus(const absl::Status& status) {
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}

// SQLite's connections do not survive a fork, so tests start children before they open any.
class SqliteCatalogTest : public ::testing::Test {
 protected:
  std::unique_ptr<Catalog> Open() { return OpenSqliteCatalog(path_).value(); }
  std::unique_ptr<SqliteConnection> Connect() {
    return SqliteConnection::Open(path_, [] {}).value();
  }

  TempDir dir_;
  std::string path_ = dir_.path() / "catalog.db";
};

TEST_F(SqliteCatalogTest, ManyProcessesCreateOneFileAtOnceAndLoseNoUpdate) {
  for (int round = 0; round < 10; ++round) {
    path_ = dir_.path() / absl::StrCat(round) / "missing/catalog.db";
    const auto count = [&]() -> absl::Status {
      if (raise(SIGSTOP) != 0) return absl::InternalError("cannot wait for the others");
      PTC_ASSIGN_OR_RETURN(const auto catalog, OpenSqliteCatalog(path_));
      for (int i = 0; i < 10; ++i) PTC_RETURN_IF_ERROR(Increment(*catalog, "count"));
      return absl::OkStatus();
    };
    std::list<ChildProcess> children;
    for (int i = 0; i < 12; ++i) {
      children.emplace_back([&] { return ExitStatus(count()); }).AwaitStop();
    }
    for (ChildProcess& child : children) child.Signal(SIGCONT);
    for (ChildProcess& child : children) ASSERT_EQ(child.Wait(), 0);
    EXPECT_EQ(Open()->Get("count").value().value().value, "120");
  }
}

TEST_F(SqliteCatalogTest, AllFilesArePrivateEvenIfTheFirstWasNot) {
  std::ofstream(path_).close();
  fs::permissions(path_, fs::perms::all);
  const auto catalog = Open();
  Put(*catalog, "secret");
  for (const char* suffix : {"", "-wal", "-shm", "-bell"}) {
    EXPECT_EQ(fs::status(path_ + suffix).permissions(), kPrivate) << suffix;
  }
}

TEST_F(SqliteCatalogTest, KeysAndRevisionsOutliveEveryProcess) {
  const auto revision = Put(*Open(), "a");
  EXPECT_EQ(Open()->Get("a").value().value().revision, revision);
  EXPECT_GT(Put(*Open(), "b"), revision);
}

TEST_F(SqliteCatalogTest, ANewerFormatIsRefused) {
  Open();
  ASSERT_OK(Connect()->Run("PRAGMA user_version = 2"));
  EXPECT_THAT(OpenSqliteCatalog(path_), FailsWith(StatusCode::kFailedPrecondition, "has format 2"));
}

TEST_F(SqliteCatalogTest, OtherFilesAreRefusedAndLeftAlone) {
  std::ofstream(path_).close();
  fs::permissions(path_, fs::perms::all);
  ASSERT_OK(Connect()->Run("CREATE TABLE recipes (name)"));
  EXPECT_THAT(OpenSqliteCatalog(path_),
              FailsWith(StatusCode::kFailedPrecondition, "another program's database"));
  std::ofstream(path_) << std::string(2000, 'x');
  EXPECT_THAT(OpenSqliteCatalog(path_), FailsWith(StatusCode::kFailedPrecondition, path_));
  EXPECT_EQ(fs::file_size(path_), 2000);
  EXPECT_EQ(fs::status(path_).permissions(), fs::perms::all);
  EXPECT_THAT(OpenSqliteCatalog(dir_.path()),
              FailsWith(StatusCode::kFailedPrecondition, "is not a file"));
}

TEST_F(SqliteCatalogTest, ALeaseDoesNotOutliveAReboot) {
  const auto catalog = Open();
  Put(*catalog, "node", "", catalog->GrantLease(absl::Hours(1)).value());
  Put(*catalog, "job");
  ASSERT_OK(Connect()->Run("UPDATE leases SET boot = ?", {"an earlier boot"}));
  EXPECT_THAT(Keys(*catalog), ElementsAre("job"));
}

TEST_F(SqliteCatalogTest, HistoryAndLogStayBounded) {
  const auto catalog = Open();
  Catalog::Revision last = 0;
  for (int i = 0; i < 2 * kSqliteHistoryRevisions; ++i) last = Put(*catalog, "a");
  EXPECT_EQ(Connect()->Integer("SELECT count(*) FROM changes").value(), kSqliteHistoryRevisions);
  EXPECT_LT(fs::file_size(path_ + "-wal"), 8 << 20);
  EXPECT_OK(catalog->Watch("", last - kSqliteHistoryRevisions, kLong));
  EXPECT_THAT(catalog->Watch("", last - kSqliteHistoryRevisions - 1, kLong),
              FailsWith(StatusCode::kOutOfRange, "history"));
}

TEST_F(SqliteCatalogTest, ACommitInAnotherProcessEndsAWaitForAChange) {
  ASSERT_OK_AND_ASSIGN(const auto change_signal, ChangeSignal::Open(path_ + "-bell"));
  const uint32_t seen = change_signal->rings();
  ChildProcess writer([&] { return ExitStatus(Increment(*Open(), "count")); });
  change_signal->Wait(seen, absl::Hours(1));
  EXPECT_EQ(change_signal->rings(), seen + 1);
  EXPECT_EQ(writer.Wait(), 0);
}

TEST_F(SqliteCatalogTest, AWriterFrozenInMidCommitStopsNoReadAndEndsNoLease) {
  Catalog::LeaseId lease = 0;
  {
    const auto catalog = Open();
    lease = catalog->GrantLease(absl::Seconds(2)).value();
    Put(*catalog, "node", "", lease);
  }
  ChildProcess writer([&] {
    const auto db = Connect();
    return ExitStatus(db->Write([&] {
      absl::Status status = db->Run("DELETE FROM entries");
      raise(SIGSTOP);
      return status;
    }));
  });
  writer.AwaitStop();

  const auto catalog = Open();
  // This waits for longer than the lease lives.
  EXPECT_THAT(catalog->RenewLease(lease), FailsWith(StatusCode::kUnavailable, "frozen"));
  EXPECT_THAT(Keys(*catalog), ElementsAre("node"));
  writer.Signal(SIGKILL);
  writer.Wait();
  EXPECT_OK(catalog->RenewLease(lease));
  EXPECT_THAT(Keys(*catalog), ElementsAre("node"));
}

}  // namespace
}  // namespace ptc
