// The etcd back end when members fail.
#include "absl/cleanup/cleanup.h"
#include "daemon/catalog/etcd_client.h"
#include "tests/daemon/catalog/catalog_calls.h"
#include "tests/daemon/catalog/etcd_cluster.h"

namespace ptc {
namespace {

using ::absl::StatusCode;
using ::testing::ElementsAre;

// A write may be lost while the members elect a leader.
void PutEventually(Catalog& catalog, const std::string& key) {
  ASSERT_TRUE(Eventually([&] { return catalog.Commit({.puts = {{key, ""}}}).ok(); }));
}

std::vector<std::string> WatchEventually(Catalog& catalog, Catalog::Revision after) {
  absl::StatusOr<Catalog::Changes> changes;
  EXPECT_TRUE(Eventually([&] {
    changes = catalog.Watch("", after, absl::Milliseconds(200));
    return changes.ok() && !changes->entries.empty();
  })) << changes.status();
  return KeysOf(changes.value());
}

class EtcdFailoverTest : public ::testing::TestWithParam<int> {};

INSTANTIATE_TEST_SUITE_P(Signals, EtcdFailoverTest, ::testing::Values(SIGKILL, SIGSTOP));

TEST_P(EtcdFailoverTest, CallsWatchesAndLeasesMoveToAnotherMember) {
  EtcdCluster etcd(3);
  ASSERT_OK_AND_ASSIGN(const auto catalog, Catalog::Open(etcd.url()));
  ASSERT_OK_AND_ASSIGN(const auto lease, catalog->GrantLease(2 * kLong));
  const auto before = Put(*catalog, "before", "", lease);
  ASSERT_THAT(KeysOf(catalog->Watch("", before - 1, kLong).value()), ElementsAre("before"));

  etcd.process(0).Signal(GetParam());
  PutEventually(*catalog, "after");
  EXPECT_THAT(WatchEventually(*catalog, before), ElementsAre("after"));
  EXPECT_OK(catalog->RenewLease(lease));
  EXPECT_THAT(Keys(*catalog), ElementsAre("after", "before"));
}

TEST(EtcdCatalogTest, AFirstCommitPassesOverADeadEndpoint) {
  EtcdCluster dead(1);
  const EtcdCluster live(1);
  dead.Kill(0);
  ASSERT_OK_AND_ASSIGN(const auto catalog, Catalog::Open(dead.url() + "," + live.endpoints()[0]));
  Put(*catalog, "a");
  EXPECT_THAT(Keys(*catalog), ElementsAre("a"));
}

TEST(EtcdCatalogTest, IsUnavailableWhileEtcdIsDownAndThenCarriesOn) {
  EtcdCluster etcd(1);
  ASSERT_OK_AND_ASSIGN(const auto catalog, Catalog::Open(etcd.url()));
  const auto before = Put(*catalog, "before");
  ASSERT_OK(catalog->Watch("", before, absl::Milliseconds(200)));

  etcd.Kill(0);
  EXPECT_THAT(catalog->Watch("", before, kLong),
              FailsWith(StatusCode::kUnavailable, etcd.endpoints()[0]));
  etcd.Start(0);
  PutEventually(*catalog, "after");
  EXPECT_THAT(WatchEventually(*catalog, before), ElementsAre("after"));
}

TEST(EtcdCatalogTest, AWatchDoesNotResumeAcrossARestartOfEtcd) {
  EtcdCluster etcd(1);
  ASSERT_OK_AND_ASSIGN(const auto catalog, Catalog::Open(etcd.url()));
  const auto before = Put(*catalog, "before");
  ASSERT_OK(catalog->Watch("", before, absl::Milliseconds(200)));

  etcd.Kill(0);
  etcd.Start(0);
  PutEventually(*catalog, "after");
  EXPECT_THAT(catalog->Watch("", before, kLong), FailsWith(StatusCode::kOutOfRange, "history"));
}

TEST(EtcdCatalogTest, ACommitToAFrozenEtcdEnds) {
  EtcdCluster etcd(1);
  ASSERT_OK_AND_ASSIGN(const auto catalog, Catalog::Open(etcd.url()));
  Put(*catalog, "a");
  etcd.process(0).Signal(SIGSTOP);
  etcd.process(0).AwaitStop();
  EXPECT_THAT(catalog->Commit({.puts = {{"b", ""}}}),
              FailsWith(StatusCode::kUnavailable, etcd.endpoints()[0]));
}

TEST(EtcdCatalogTest, ADeletionAtTheCompactedRevisionIsNotPassedOver) {
  const EtcdCluster etcd(1);
  ASSERT_OK_AND_ASSIGN(const auto catalog, Catalog::Open(etcd.url()));
  const auto before = Put(*catalog, "a");
  ASSERT_OK(EtcdClient(etcd.endpoints()).Compact(Write(*catalog, {.deletes = {{"a"}}})));
  EXPECT_THAT(catalog->Watch("", before, kLong), FailsWith(StatusCode::kOutOfRange, "history"));
}

TEST(EtcdCatalogTest, IgnoresAProxyInTheEnvironment) {
  const EtcdCluster etcd(1);
  EtcdCluster dead(1);
  dead.Kill(0);
  setenv("grpc_proxy", ("http://" + dead.endpoints()[0]).c_str(), 1);
  setenv("no_grpc_proxy", "nothing.invalid", 1);
  const absl::Cleanup restore = [] {
    unsetenv("grpc_proxy");
    unsetenv("no_grpc_proxy");
  };
  EXPECT_OK(Catalog::Open(etcd.url()).value()->List(""));
}

}  // namespace
}  // namespace ptc
