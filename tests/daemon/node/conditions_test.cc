#include "daemon/node/conditions.h"

#include <sstream>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "daemon/base/files.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace ptc {
namespace {

using absl::Seconds;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::SizeIs;

constexpr Instant kStart(absl::Hours(1));

// On the nodes a and b, with step 5 saved and not yet copied.
v1::JobRecord SavedJob() {
  v1::JobRecord job;
  job.mutable_policy()->set_copies(2);
  job.mutable_generation()->set_number(1);
  job.mutable_generation()->set_devices("a:0,b:0");
  job.mutable_generation()->add_committed_steps(5);
  v1::SnapshotRecord& snapshot = *job.add_snapshots();
  snapshot.set_generation(1);
  snapshot.set_step(5);
  snapshot.set_copies(1);
  snapshot.add_holders("a");
  snapshot.add_holders("b");
  return job;
}

std::vector<std::string> Observed(const v1::JobRecord& job, const JobObservations& observed,
                                  const NodeObservations& node = {.node = "a"}) {
  std::vector<std::string> told;
  for (const v1::Condition& each : ObservedConditions(job, {{"a", 1}, {"b", 1}}, node, observed)) {
    told.push_back(each.name() + ": " + each.cause());
  }
  return told;
}

TEST(ConditionsTest, TheDocsHaveARowForEachKindAndNoOther) {
  std::vector<std::string> expected;
  expected.reserve(kConditionKinds.size());
  for (const ConditionKind* kind : kConditionKinds) {
    expected.push_back(
        absl::StrCat("| `", std::string(kind->name), "` | ",
                     absl::AsciiStrToLower(v1::Condition::Severity_Name(kind->severity)), " | ",
                     std::string(kind->summary), " | ", std::string(kind->remedy), " |"));
  }
  std::vector<std::string> rows;
  std::istringstream docs(ReadFile(PTC_DOCS_DIR "/conditions.md").value_or(""));
  for (std::string line; std::getline(docs, line);) {
    if (absl::StrContains(line, "| critical |") || absl::StrContains(line, "| warning |")) {
      rows.push_back(line);
    }
  }
  EXPECT_THAT(rows, testing::UnorderedElementsAreArray(expected));
}

TEST(ConditionsTest, ABacklogIsBlamedOnItsRealCause) {
  v1::JobRecord job = SavedJob();
  v1::ReportReply reply;
  reply.add_awaited_ranks(1);
  reply.set_awaited_count(1);
  JobObservations observed{.backlog = Sealer::Backlog{.oldest = {1, 6}, .answer = reply}};
  EXPECT_THAT(
      Observed(job, observed),
      ElementsAre("rank-not-saving: step 6 does not commit: rank 1 on node 'b' did not save it"));

  observed.backlog->answer = absl::UnavailableError("node 'b': \xff");
  EXPECT_THAT(Observed(job, observed),
              ElementsAre("commit-failing: node 'a' cannot have step 6 committed: node 'b': ?"));
  EXPECT_THAT(Observed(job, observed, {.catalog_write = absl::ResourceExhaustedError("full")}),
              ElementsAre(HasSubstr("catalog-refuses-writes")));

  job.mutable_generation()->mutable_launch()->set_finished(true);
  EXPECT_THAT(Observed(job, observed), IsEmpty());
}

TEST(ConditionsTest, RanksMayReachOneSaveFurtherApartThanSeveral) {
  EXPECT_FALSE(IsOverdue({.steps = 1, .since = kStart}, kStart + Seconds(29)));
  EXPECT_TRUE(IsOverdue({.steps = 1, .since = kStart}, kStart + Seconds(30)));
  EXPECT_FALSE(IsOverdue({.steps = 200, .since = kStart}, kStart + Seconds(9)));
  EXPECT_TRUE(IsOverdue({.steps = 3, .since = kStart}, kStart + Seconds(10)));
}

TEST(ConditionsTest, OnlyAMarkThatIsBehindCanLag) {
  v1::JobRecord job = SavedJob();
  const JobObservations lagging{.protection_lags = true, .durable_lags = true};
  EXPECT_THAT(Observed(job, lagging), ElementsAre(HasSubstr("no step is protected")));
  job.mutable_snapshots(0)->set_copies(2);
  EXPECT_THAT(Observed(job, lagging), IsEmpty());

  job.mutable_policy()->set_durable_dir("/data");
  job.mutable_durable()->set_step(3);
  EXPECT_THAT(Observed(job, lagging), ElementsAre(HasSubstr("the durable step stays at 3")));
  job.mutable_durable()->set_step(5);
  EXPECT_THAT(Observed(job, lagging), IsEmpty());
}

TEST(ConditionsTest, ALauncherIsMissedOnlyByAJobThatRunsUnderLaunchers) {
  using enum Presence;
  const LiveNodes all = {{"a", 1}, {"b", 1}, {"c", 1}};
  v1::JobRecord job = SavedJob();
  EXPECT_EQ(NodeWithoutLauncher(job, all, "b", kNothing), "");
  EXPECT_EQ(NodeWithoutLauncher(job, all, "a", kLauncher), "");
  EXPECT_EQ(NodeWithoutLauncher(job, all, "b", kLauncher), "a");
  EXPECT_EQ(NodeWithoutLauncher(job, {{"b", 1}}, "b", kLauncher), "");

  v1::LaunchRecord& launch = *job.mutable_generation()->mutable_launch();
  launch.set_rendezvous("a:1");
  EXPECT_EQ(NodeWithoutLauncher(job, all, "b", kNothing), "b");
  EXPECT_EQ(NodeWithoutLauncher(job, all, "b", kOnlyWorkers), "");
  EXPECT_EQ(NodeWithoutLauncher(job, all, "b", kLauncher), "");
  EXPECT_EQ(NodeWithoutLauncher(job, all, "c", kNothing), "");

  launch.add_finished_nodes("b");
  EXPECT_EQ(NodeWithoutLauncher(job, all, "b", kNothing), "");
  EXPECT_EQ(NodeWithoutLauncher(job, all, "a", kNothing), "a");
  launch.set_failed(true);
  EXPECT_EQ(NodeWithoutLauncher(job, all, "a", kNothing), "");
}

TEST(LagTest, AMarkThatKeepsMovingDoesNotLagThoughItNeverCatchesUp) {
  Lag lag(Seconds(60));
  for (int step = 0; step < 100; ++step) {
    EXPECT_FALSE(lag.TooLong(kStart + step * Seconds(20)));
    lag.Update(/*behind=*/true, step, kStart + step * Seconds(20));
  }
  EXPECT_TRUE(lag.TooLong(kStart + 99 * Seconds(20) + Seconds(60)));
}

TEST(LagTest, TheLimitFollowsTheLastWaitWithinBounds) {
  Lag lag(Seconds(60));
  lag.Update(/*behind=*/true, 1, kStart);
  lag.Update(/*behind=*/true, 2, kStart + Seconds(100));
  EXPECT_FALSE(lag.TooLong(kStart + Seconds(299)));
  EXPECT_TRUE(lag.TooLong(kStart + Seconds(300)));
  lag.Update(/*behind=*/true, 3, kStart + Seconds(10000));
  EXPECT_TRUE(lag.TooLong(kStart + Seconds(10600)));
  lag.Update(/*behind=*/false, 4, kStart + Seconds(10600));
  EXPECT_FALSE(lag.TooLong(kStart + Seconds(99999)));
}

TEST(WarningFilterTest, TellsOfAConditionOnceThoughItsCauseChangesOrItFlickers) {
  const auto refused = [](int step) {
    v1::JobRecord job = SavedJob();
    job.mutable_generation()->add_refusals()->set_step(step);
    return RecordConditions(job, {{"a", 1}, {"b", 1}});
  };
  WarningFilter filter;
  EXPECT_THAT(filter.Fresh(refused(6), kStart), ElementsAre(HasSubstr("step 6 did not commit")));
  EXPECT_THAT(filter.Fresh(refused(7), kStart + Seconds(600)), IsEmpty());
  EXPECT_THAT(filter.Fresh({}, kStart + Seconds(601)), IsEmpty());
  EXPECT_THAT(filter.Fresh(refused(9), kStart + Seconds(602)), IsEmpty());
  EXPECT_THAT(filter.Fresh({}, kStart + Seconds(603)), IsEmpty());
  EXPECT_THAT(filter.Fresh(refused(99), kStart + Seconds(663)), SizeIs(1));
}

}  // namespace
}  // namespace ptc
