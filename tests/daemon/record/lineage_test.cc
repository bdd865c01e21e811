#include "daemon/record/lineage.h"

#include "absl/functional/function_ref.h"
#include "daemon/record/job_edit.h"
#include "gtest/gtest.h"
#include "tests/status_matchers.h"

namespace ptc {
namespace {

StoredJob Created() { return {JobEdit::Create({}), 10}; }

StoredJob Edited(const StoredJob& before, absl::FunctionRef<void(JobEdit&)> change) {
  JobEdit edit(before.record);
  change(edit);
  StoredJob after{edit.record(), before.revision + 1};
  EXPECT_OK(CountEdit(before.record, after.record));
  return after;
}

StoredJob Saved(const StoredJob& before, int64_t step) {
  return Edited(before, [&](JobEdit& edit) {
    v1::SnapshotRecord snapshot;
    snapshot.set_generation(edit.record().generation().number());
    snapshot.set_step(step);
    EXPECT_OK(edit.CommitSnapshot(snapshot));
  });
}

StoredJob Restarted(StoredJob job, int times = 1) {
  const auto restart = [](JobEdit& edit) {
    edit.Restart(edit.record().generation().number(), "", false);
  };
  for (int i = 0; i < times; ++i) job = Edited(job, restart);
  return job;
}

TEST(LineageTest, LaterRecordsAreCurrentHoweverManyWereMissed) {
  const StoredJob known = Saved(Created(), 1);
  EXPECT_EQ(Compare(known, known), Lineage::kCurrent);
  EXPECT_EQ(Compare(known, Saved(known, 2)), Lineage::kCurrent);
  EXPECT_EQ(Compare(known, Restarted(known, 20)), Lineage::kCurrent);
}

TEST(LineageTest, ABackupIsOutdatedWhateverItsRevision) {
  StoredJob backup = Saved(Created(), 1);
  for (const StoredJob& known : {Saved(backup, 2), Restarted(backup), Restarted(backup, 20)}) {
    for (const int64_t revision : {1, 1000}) {
      backup.revision = revision;
      EXPECT_EQ(Compare(known, backup), Lineage::kOutdated);
    }
  }
}

TEST(LineageTest, ARecordThatGotFurtherAtALowerRevisionHasOvertaken) {
  const StoredJob backup = Saved(Created(), 1);
  EXPECT_EQ(Compare({backup.record, 1000}, Saved(backup, 2)), Lineage::kOvertaken);
}

TEST(LineageTest, TwoGenerationsOfOneNumberDiverge) {
  const StoredJob backup = Saved(Created(), 1);
  const StoredJob known = Saved(Restarted(backup), 7);
  const StoredJob found = Saved(Restarted(backup), 7);
  EXPECT_EQ(Compare(known, found), Lineage::kDiverged);
  EXPECT_TRUE(DisagreeOn(known.record, found.record, 2));
  EXPECT_FALSE(DisagreeOn(known.record, found.record, 1));
}

TEST(LineageTest, RestartsFromTheBackupDoNotOutrankALaterStep) {
  const StoredJob backup = Saved(Created(), 1);
  const StoredJob known{Saved(backup, 7).record, 1000};
  EXPECT_EQ(Compare(known, Restarted(backup)), Lineage::kDiverged);
  EXPECT_EQ(Compare(known, Restarted(backup, 20)), Lineage::kDiverged);
}

TEST(LineageTest, ARecordThatIsWrittenBackIsCurrentAndReusesNoGenerationNumber) {
  const StoredJob backup = Saved(Created(), 1);
  const StoredJob known = Restarted(backup, 2);
  StoredJob written{known.record, 1};
  Supersede(written.record, backup.record);
  EXPECT_EQ(Compare(known, written), Lineage::kCurrent);
  EXPECT_EQ(Compare(backup, written), Lineage::kCurrent);
  EXPECT_GT(Restarted(written).record.generation().number(), kGenerationsSkipped);
}

TEST(LineageTest, AnEditMayNotTurnTheRecordBack) {
  const StoredJob before = Saved(Created(), 1);
  v1::JobRecord after = before.record;
  after.mutable_generation()->clear_committed_steps();
  EXPECT_THAT(CountEdit(before.record, after), FailsWith(absl::StatusCode::kInternal, "turn back"));
}

}  // namespace
}  // namespace ptc
