// The agreement on a stop step, and the job's record, without any I/O.
#include <random>

#include "daemon/coordinator/stop_verdict.h"
#include "daemon/node/stop_gate.h"
#include "daemon/record/job_edit.h"
#include "daemon/record/queries.h"
#include "tests/status_matchers.h"

namespace ptc {
namespace {

using absl::StatusCode;

constexpr Instant kNow(absl::Hours(1));

class AgreementTest : public testing::Test {
 protected:
  absl::Status Commit(int64_t generation, int64_t step) {
    v1::SnapshotRecord snapshot;
    snapshot.set_generation(generation);
    snapshot.set_step(step);
    snapshot.add_holders("n0");
    return edit.CommitSnapshot(snapshot);
  }

  JobEdit edit{JobEdit::Create({.ranks = {{"n0", 0}}})};
  const v1::JobRecord& job = edit.record();
};

// Nodes step, ask again, are held and learn of the record in random orders, while rescales come and
// go.
TEST_F(AgreementTest, AllRanksStopAtTheSameStepsInAnyOrderOfEvents) {
  constexpr int kNodes = 3;
  constexpr int kSteps = 60;
  const v1::JobRecord fresh = job;
  size_t stops = 0;
  for (int seed = 0; seed < 300; ++seed) {
    std::mt19937 random(seed);
    edit = JobEdit(fresh);
    std::array<StopGate, kNodes> gates;
    std::array<int64_t, kNodes> next{};
    std::array<int64_t, kNodes> last{};
    std::array<std::vector<int64_t>, kNodes> stopped;
    for (StopGate& gate : gates) gate.Update(job);
    WorkerSummary answers;
    int asked = 0;
    while (*std::ranges::min_element(next) < kSteps) {
      const int node = random() % kNodes;
      const int event = random() % 40;
      const int64_t operation = job.rescale().number();
      if (event < 25 && next[node] < kSteps) {
        const std::optional<int64_t> due = gates[node].Pass(1, node, next[node], kNow);
        if (due.value_or(0) != 0) stopped[node].push_back(next[node]);
        if (due) last[node] = *due;
        if (due) ++next[node];
      } else if (event < 27 && next[node] > 0) {
        ASSERT_EQ(gates[node].Pass(1, node, next[node] - 1, kNow), last[node]) << "seed " << seed;
      } else if (event < 30) {
        gates[node].Update(job);
      } else if (operation == 0) {
        if (job.last_operation() < 12) {
          ASSERT_OK(edit.BeginRescale({}));
        }
        answers = {};
        asked = 0;
      } else if (event == 39) {
        ASSERT_OK(edit.FailRescale(operation, absl::CancelledError()));
      } else if (asked < kNodes) {
        gates[asked].Update(job);
        gates[asked].Hold(operation, kNow);
        answers.Add(gates[asked++].Describe(operation, kNow));
      } else if (asked++ == kNodes) {
        ASSERT_OK(edit.PublishStop(operation, answers.NextStep()));
      }
    }
    EXPECT_THAT(stopped, testing::Each(stopped[0])) << "seed " << seed;
    stops += stopped[0].size();
  }
  EXPECT_GT(stops, 300);
}

TEST_F(AgreementTest, AHoldThatRunsOutLetsTrainingGoOnAndFailsTheRescale) {
  StopGate gate;
  ASSERT_OK(edit.BeginRescale({}));
  gate.Update(job);
  gate.Hold(1, kNow);
  EXPECT_EQ(gate.Pass(1, 0, 5, kNow), std::nullopt);
  EXPECT_EQ(gate.Pass(1, 0, 5, kNow + StopGate::kHoldLimit), 0);
  ASSERT_OK(edit.PublishStop(1, 5));
  gate.Update(job);
  EXPECT_EQ(gate.Pass(1, 0, 6, kNow), 0);
  WorkerSummary summary;
  summary.Add(gate.Describe(1, kNow));
  EXPECT_THAT(JudgeStop(job, summary, false), FailsWith(StatusCode::kUnavailable, "agree"));
}

TEST_F(AgreementTest, ARankIsThereUntilItsLastConnectionEnds) {
  StopGate gate;
  gate.Update(job);
  gate.Attached(1, 0);
  gate.Saved(1, 0, 7);
  gate.Attached(1, 0);
  gate.Saved(1, 0, 6);  // All that the worker has heard of.
  EXPECT_FALSE(gate.Detached(1, 0));
  EXPECT_EQ(gate.Describe(1, kNow).attached(), 1);
  EXPECT_FALSE(gate.Describe(1, kNow).has_last_possible_step());

  EXPECT_FALSE(gate.Detached(1, 0));
  EXPECT_EQ(gate.Describe(1, kNow).attached(), 0);
  EXPECT_EQ(gate.Describe(1, kNow).last_possible_step(), 7);
}

TEST_F(AgreementTest, AStopWhoseAnswerWasLostIsGivenAgainAfterAReconnect) {
  StopGate gate;
  ASSERT_OK(edit.BeginRescale({}));
  ASSERT_OK(edit.PublishStop(1, 5));
  gate.Update(job);
  gate.Attached(1, 0);
  EXPECT_EQ(gate.Pass(1, 0, 5, kNow), 1);
  gate.Attached(1, 0);
  gate.Resumed(1, 0, 4, /*stopped=*/false, kNow);
  EXPECT_EQ(gate.Pass(1, 0, 5, kNow), 1);
  EXPECT_EQ(gate.Pass(1, 0, 6, kNow), 0);
}

TEST_F(AgreementTest, TheCoordinatorWaitsForAnySnapshotThatCanStillCommit) {
  const auto goes_on = [&](const WorkerSummary& summary) {
    return JudgeStop(job, summary, /*late=*/false).value().go_on;
  };
  ASSERT_OK(Commit(1, 10));
  WorkerSummary summary;
  EXPECT_TRUE(goes_on(summary));
  EXPECT_FALSE(goes_on({.silence = "no answer"}));
  summary.total.set_reporting(true);
  EXPECT_FALSE(goes_on(summary));

  summary = {};
  summary.total.set_attached(1);
  summary.total.set_last_possible_step(20);
  EXPECT_FALSE(goes_on(summary));
  ASSERT_OK(Commit(1, 20));
  EXPECT_TRUE(goes_on(summary));

  summary.total.clear_last_possible_step();
  summary.total.set_stopped_step(25);
  EXPECT_FALSE(goes_on(summary));
  ASSERT_OK(edit.RefuseSnapshot({1, 25}, "a gap"));
  EXPECT_THAT(JudgeStop(job, summary, false), FailsWith(StatusCode::kInvalidArgument, "a gap"));
}

TEST_F(AgreementTest, TheStartSnapshotStaysPutUntilTheRescaleCommits) {
  ASSERT_OK(Commit(1, 10));
  EXPECT_FALSE(MustKeep(job, "n0", {1, 9}, true));
  EXPECT_TRUE(MustKeep(job, "n0", {1, 11}, false));
  EXPECT_FALSE(MustKeep(job, "n1", {1, 10}, false));

  ASSERT_OK(edit.BeginRescale({}));
  ASSERT_OK(edit.BeginMove(1, ""));
  EXPECT_THAT(Commit(1, 11), FailsWith(StatusCode::kUnavailable, "moving"));
  EXPECT_TRUE(MustKeep(job, "n0", {1, 10}, false) && MustKeep(job, "n1", {1, 10}, false));

  ASSERT_OK(edit.CommitRescale(1, {.ranks = {{"n1", 0}}, .start = *FindSnapshot(job)}));
  EXPECT_EQ(job.generation().start_step(), 10);
  EXPECT_THAT(Commit(1, 11), FailsWith(StatusCode::kAborted, "fenced"));
  EXPECT_FALSE(MustKeep(job, "n0", {1, 10}, false) || MustKeep(job, "n0", {1, 11}, true));
  EXPECT_TRUE(MustKeep(job, "n1", {1, 10}, false));
}

}  // namespace
}  // namespace ptc
