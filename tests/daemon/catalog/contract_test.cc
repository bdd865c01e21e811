// What catalog.h promises, on each back end.
#include <future>
#include <map>
#include <thread>

#include "daemon/catalog/etcd_client.h"
#include "daemon/catalog/sqlite_catalog.h"
#include "tests/daemon/catalog/catalog_calls.h"
#include "tests/daemon/catalog/etcd_cluster.h"

namespace ptc {
namespace {

using ::absl::StatusCode;
using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::UnorderedElementsAre;
using namespace std::string_literals;

class CatalogTest : public ::testing::TestWithParam<std::string> {
 protected:
  // Leaves a watch only the changes after the present revision, or a few more.
  void LoseHistory() {
    if (etcd_) {
      Put(*catalog_, "filler");
      ASSERT_OK(EtcdClient(etcd_->endpoints()).Compact(Put(*catalog_, "filler")));
    } else {
      for (int i = 0; i <= kSqliteHistoryRevisions; ++i) Put(*catalog_, "filler");
    }
  }

  Catalog::Revision Now() { return catalog_->List("").value().revision; }

  TempDir dir_;
  std::unique_ptr<EtcdCluster> etcd_ =
      GetParam() == "etcd" ? std::make_unique<EtcdCluster>(1) : nullptr;
  std::string url_ = etcd_ ? etcd_->url() : "sqlite:" + (dir_.path() / "catalog.db").string();
  std::unique_ptr<Catalog> catalog_ = Catalog::Open(url_).value();
  // Another daemon's view of it.
  std::unique_ptr<Catalog> other_ = Catalog::Open(url_).value();
};

INSTANTIATE_TEST_SUITE_P(BackEnds, CatalogTest, ::testing::Values("sqlite", "etcd"),
                         [](const auto& info) { return info.param; });

TEST_P(CatalogTest, GetReturnsTheLastWriteAndItsRevision) {
  EXPECT_FALSE(catalog_->Get("a").value());
  const auto first = Put(*catalog_, "a", "one");
  const auto second = Put(*catalog_, "a", "two");
  Put(*catalog_, "ab");
  EXPECT_GT(second, first);
  ASSERT_OK_AND_ASSIGN(const auto entry, other_->Get("a"));
  ASSERT_TRUE(entry);
  EXPECT_EQ(entry->key, "a");
  EXPECT_EQ(entry->value, "two");
  EXPECT_EQ(entry->revision, second);
}

TEST_P(CatalogTest, KeysAndValuesAreAnyBytes) {
  Put(*catalog_, "k\0\xff"s, "\0\xfe\0"s);
  Put(*catalog_, "k", "");
  EXPECT_EQ(catalog_->Get("k\0\xff"s).value().value().value, "\0\xfe\0"s);
  EXPECT_EQ(catalog_->Get("k").value().value().value, "");
}

TEST_P(CatalogTest, ListGivesThePrefixInByteOrder) {
  EXPECT_GT(Now(), 0);
  Catalog::Revision last = 0;
  for (const char* key : {"j/b", "j0", "j/\xff", "j/", "j/\xff\xff", "j", "j/B", "\xff\xff"}) {
    last = Put(*catalog_, key);
  }
  EXPECT_THAT(Keys(*catalog_, "j/"), ElementsAre("j/", "j/B", "j/b", "j/\xff", "j/\xff\xff"));
  EXPECT_THAT(Keys(*catalog_, "j/\xff"), ElementsAre("j/\xff", "j/\xff\xff"));
  EXPECT_THAT(Keys(*catalog_, "\xff"), ElementsAre("\xff\xff"));
  EXPECT_EQ(Keys(*catalog_).size(), 8);
  EXPECT_EQ(catalog_->List("nothing").value().revision, last);
}

TEST_P(CatalogTest, ListAndWatchTakeManyLargeValues) {
  const auto before = Now();
  Catalog::Revision last = 0;
  for (char c = 'a'; c < 'g'; ++c) last = Put(*catalog_, "big/"s + c, std::string(1 << 20, c));
  ASSERT_OK_AND_ASSIGN(const auto listing, catalog_->List("big/"));
  ASSERT_EQ(listing.entries.size(), 6);
  for (const auto& entry : listing.entries) {
    EXPECT_TRUE(entry.value == std::string(1 << 20, entry.key.back())) << entry.key;
  }
  EXPECT_EQ(Changed(*catalog_, "big/", before, last).size(), 6);
}

TEST_P(CatalogTest, CommitAppliesAllWritesAtOneRevision) {
  const auto old = Put(*catalog_, "old");
  const auto revision = Write(*catalog_, {.conditions = {{"old", old}, {"a", 0}},
                                          .puts = {{"a", "1"}, {"b", "2"}},
                                          .deletes = {{"old"}}});
  EXPECT_THAT(Keys(*other_), ElementsAre("a", "b"));
  EXPECT_EQ(other_->Get("a").value().value().revision, revision);
  EXPECT_EQ(other_->Get("b").value().value().revision, revision);
}

TEST_P(CatalogTest, AFailedConditionWritesNothing) {
  const auto stale = Put(*catalog_, "a");
  const auto fresh = Put(*catalog_, "a");
  for (const Catalog::Condition& condition :
       {Catalog::Condition{"a", stale}, {"a", 0}, {"missing", fresh}}) {
    EXPECT_FALSE(
        catalog_
            ->Commit(
                {.conditions = {{"a", fresh}, condition}, .puts = {{"b", "1"}}, .deletes = {{"a"}}})
            .value());
  }
  EXPECT_THAT(Keys(*catalog_), ElementsAre("a"));
  EXPECT_EQ(Now(), fresh);
}

TEST_P(CatalogTest, ACommitWithNoEffectMakesNoRevision) {
  const auto revision = Put(*catalog_, "a");
  EXPECT_EQ(Write(*catalog_, {.deletes = {{"missing"}}}), revision);
  EXPECT_EQ(Write(*catalog_, {.conditions = {{"a", revision}}}), revision);
}

TEST_P(CatalogTest, DeleteTakesAKeyOrAPrefix) {
  for (const char* key : {"a", "a/1", "b/1", "b/2", "b0"}) Put(*catalog_, key);
  Write(*catalog_, {.deletes = {{"a"}, {"b/", true}, {"b/1"}}});
  EXPECT_THAT(Keys(*catalog_), ElementsAre("a/1", "b0"));
  Write(*catalog_, {.conditions = {{"a", 0}}, .deletes = {{"", true}}});
  EXPECT_THAT(Keys(*catalog_), IsEmpty());
}

TEST_P(CatalogTest, CommitsAreTakenUpToTheLimitsAndNoFurther) {
  Catalog::Transaction full;
  for (size_t i = 0; i < Catalog::kMaxCommitOperations; ++i) {
    const std::string key = absl::StrCat(1000 + i);
    const size_t share = Catalog::kMaxCommitBytes / Catalog::kMaxCommitOperations;
    full.conditions.push_back({key, 0});
    full.puts.push_back({key, std::string(share - 2 * key.size(), 'x')});
  }
  Catalog::Transaction over = full;
  over.puts[0].value += 'x';
  EXPECT_THAT(catalog_->Commit(over), FailsWith(StatusCode::kInvalidArgument, "bytes is over"));
  over = full;
  over.deletes.push_back({"one more"});
  EXPECT_THAT(catalog_->Commit(over), FailsWith(StatusCode::kInvalidArgument, "129 operations"));
  Write(*catalog_, full);
  EXPECT_EQ(Keys(*catalog_).size(), Catalog::kMaxCommitOperations);
}

TEST_P(CatalogTest, MalformedCommitsAreRefused) {
  const auto twice = FailsWith(StatusCode::kInvalidArgument, "'ab' twice");
  EXPECT_THAT(catalog_->Commit({.puts = {{"ab", "1"}, {"ab", "2"}}}), twice);
  EXPECT_THAT(catalog_->Commit({.puts = {{"ab", "1"}}, .deletes = {{"ab"}}}), twice);
  EXPECT_THAT(catalog_->Commit({.puts = {{"ab", "1"}}, .deletes = {{"a", true}}}), twice);
  const auto bad_key = FailsWith(StatusCode::kInvalidArgument, "1 to 4096 bytes");
  EXPECT_THAT(catalog_->Commit({.puts = {{"", "1"}}}), bad_key);
  EXPECT_THAT(catalog_->Commit({.puts = {{std::string(4097, 'k'), "1"}}}), bad_key);
  EXPECT_THAT(Keys(*catalog_), IsEmpty());
}

TEST_P(CatalogTest, RacingSwapsLoseNoUpdate) {
  std::vector<std::jthread> threads;
  for (Catalog* catalog : {catalog_.get(), catalog_.get(), other_.get(), other_.get()}) {
    threads.emplace_back([catalog] {
      for (int i = 0; i < 25; ++i) EXPECT_OK(Increment(*catalog, "count"));
    });
  }
  threads.clear();
  EXPECT_EQ(catalog_->Get("count").value().value().value, "100");
}

TEST_P(CatalogTest, RevokingALeaseDeletesTheKeysStillOnIt) {
  ASSERT_OK_AND_ASSIGN(const auto lease, catalog_->GrantLease(kLong));
  for (const char* key : {"a", "b", "kept"}) Put(*catalog_, key, "", lease);
  const auto before = Put(*catalog_, "kept");
  ASSERT_OK(other_->RevokeLease(lease));
  EXPECT_THAT(Keys(*catalog_), ElementsAre("kept"));
  EXPECT_THAT(Changed(*catalog_, "", before, Now()), ElementsAre("a", "b"));

  EXPECT_OK(catalog_->RevokeLease(lease));
  EXPECT_THAT(catalog_->RenewLease(lease), FailsWith(StatusCode::kNotFound, "lease has ended"));
  EXPECT_THAT(catalog_->Commit({.puts = {{"c", ""}, {"d", "", lease}}}),
              FailsWith(StatusCode::kNotFound, "lease has ended"));
  EXPECT_THAT(Keys(*catalog_), ElementsAre("kept"));
}

TEST_P(CatalogTest, ALeaseRunsOutAfterItsOwnerHasGoneAndWakesAWatch) {
  ASSERT_OK_AND_ASSIGN(const auto lease, other_->GrantLease(absl::Seconds(2)));
  const auto revision = Put(*other_, "node", "", lease);
  other_.reset();
  EXPECT_THAT(KeysOf(catalog_->Watch("", revision, kLong).value()), ElementsAre("node"));
  EXPECT_THAT(Keys(*catalog_), IsEmpty());
  EXPECT_THAT(catalog_->RenewLease(lease), FailsWith(StatusCode::kNotFound, "lease has ended"));
}

TEST_P(CatalogTest, ARenewedLeaseOutlivesAYoungerOne) {
  ASSERT_OK_AND_ASSIGN(const auto renewed, catalog_->GrantLease(absl::Seconds(3)));
  ASSERT_OK_AND_ASSIGN(const auto neglected, catalog_->GrantLease(absl::Seconds(4)));
  Put(*catalog_, "renewed", "", renewed);
  Put(*catalog_, "neglected", "", neglected);
  ASSERT_TRUE(Eventually(
      [&] { return !catalog_->RenewLease(renewed).ok() || !catalog_->Get("neglected").value(); }));
  EXPECT_THAT(Keys(*catalog_), ElementsAre("renewed"));
}

TEST_P(CatalogTest, GrantsAndRenewalsAreNotChanges) {
  const auto before = Now();
  ASSERT_OK_AND_ASSIGN(const auto lease, catalog_->GrantLease(kLong));
  EXPECT_EQ(Now(), before);
  const auto revision = Put(*catalog_, "node", "", lease);
  ASSERT_OK(catalog_->RenewLease(lease));
  EXPECT_EQ(Now(), revision);
  EXPECT_THAT(KeysOf(other_->Watch("", revision, absl::Milliseconds(200)).value()), IsEmpty());
}

TEST_P(CatalogTest, WatchReportsPastChangesUnderThePrefixOnly) {
  const auto after = Put(*catalog_, "j/before");
  Put(*catalog_, "j/twice");
  Put(*catalog_, "k/elsewhere");
  Put(*catalog_, "j/twice");
  Put(*catalog_, "j/gone");
  const auto last = Write(*catalog_, {.puts = {{"j/new", ""}}, .deletes = {{"j/g", true}}});
  EXPECT_THAT(Changed(*other_, "j/", after, last), ElementsAre("j/gone", "j/new", "j/twice"));
  // The same catalog can look at them again, and from further back.
  EXPECT_THAT(KeysOf(other_->Watch("j/", last - 1, kLong).value()),
              UnorderedElementsAre("j/gone", "j/new"));
  EXPECT_EQ(Changed(*other_, "j/", 0, last).size(), 4);
}

TEST_P(CatalogTest, WatchGivesTheLastValuesAndMarksDeletions) {
  Catalog::Revision after = Put(*catalog_, "j/gone");
  Put(*catalog_, "j/twice", "first");
  const auto second = Put(*catalog_, "j/twice", "second");
  const auto last = Write(*catalog_, {.puts = {{"j/empty", ""}}, .deletes = {{"j/gone"}}});
  std::map<std::string, Catalog::Entry> seen;
  while (after < last) {
    ASSERT_OK_AND_ASSIGN(const auto changes, other_->Watch("j/", after, kLong));
    for (const Catalog::Entry& entry : changes.entries) seen[entry.key] = entry;
    after = changes.revision;
  }
  EXPECT_EQ(seen.size(), 3);
  EXPECT_EQ(seen["j/twice"], (Catalog::Entry{"j/twice", "second", second}));
  EXPECT_EQ(seen["j/empty"], (Catalog::Entry{"j/empty", "", last}));
  EXPECT_EQ(seen["j/gone"], (Catalog::Entry{"j/gone", "", 0}));
}

TEST_P(CatalogTest, WatchSkipsWhatTheCallerHasSeenMeanwhile) {
  ASSERT_OK(other_->Watch("", Now(), absl::Milliseconds(200)));
  const auto seen = Put(*catalog_, "seen");
  const auto last = Put(*catalog_, "unseen");
  EXPECT_THAT(Changed(*other_, "", seen, last), ElementsAre("unseen"));
}

TEST_P(CatalogTest, ALoopOfShortWatchesMissesNothing) {
  Catalog::Revision after = Now();
  const std::jthread writer([&] {
    for (int i = 0; i < 100; ++i) {
      Put(*other_, absl::StrCat("j/", i));
      Put(*other_, "noise");
    }
  });
  std::vector<std::string> keys;
  ASSERT_TRUE(Eventually([&] {
    const auto changes = catalog_->Watch("j/", after, absl::Milliseconds(1)).value();
    EXPECT_GE(changes.revision, after);
    after = changes.revision;
    for (const Catalog::Entry& entry : changes.entries) keys.push_back(entry.key);
    return keys.size() >= 100;
  }));
  EXPECT_EQ(keys.size(), 100);
  EXPECT_EQ(std::set(keys.begin(), keys.end()).size(), 100);
}

TEST_P(CatalogTest, OneCommitWakesManyWatches) {
  const auto after = Now();
  std::vector<std::future<absl::StatusOr<Catalog::Changes>>> watches(20);
  for (auto& watch : watches) {
    watch = std::async(std::launch::async, [&] { return catalog_->Watch("j/", after, kLong); });
  }
  const auto revision = Put(*other_, "j/a");
  for (auto& watch : watches) {
    ASSERT_OK_AND_ASSIGN(const auto changes, watch.get());
    EXPECT_THAT(KeysOf(changes), ElementsAre("j/a"));
    EXPECT_EQ(changes.revision, revision);
  }
}

TEST_P(CatalogTest, AWatchFromLostHistoryFailsAndGoesOnFromAListing) {
  const auto old = Put(*catalog_, "idle/a");
  LoseHistory();
  EXPECT_THAT(other_->Watch("idle/", old, kLong), FailsWith(StatusCode::kOutOfRange, "history"));
  ASSERT_OK_AND_ASSIGN(const auto listing, other_->List("idle/"));
  Put(*catalog_, "idle/b");
  EXPECT_THAT(KeysOf(other_->Watch("idle/", listing.revision, kLong).value()),
              ElementsAre("idle/b"));
}

TEST_P(CatalogTest, AWatchFromTheFutureFails) {
  EXPECT_THAT(catalog_->Watch("", Now() + 1, kLong), FailsWith(StatusCode::kOutOfRange, "history"));
}

TEST(CatalogUrlTest, MalformedUrlsAreNamed) {
  for (const char* url : {"", "sqlite:", "catalog.db", "etcd:127.0.0.1:1"}) {
    EXPECT_THAT(Catalog::Open(url), FailsWith(StatusCode::kInvalidArgument, "neither sqlite:PATH"));
  }
  for (const char* rest : {"", "127.0.0.1", ":1", "127.0.0.1:0", "127.0.0.1:1,", "a/b:1"}) {
    EXPECT_THAT(Catalog::Open("etcd://"s + rest),
                FailsWith(StatusCode::kInvalidArgument, "is not HOST:PORT"));
  }
}

}  // namespace
}  // namespace ptc
