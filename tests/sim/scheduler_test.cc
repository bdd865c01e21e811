#include "tests/sim/scheduler.h"

#include <set>

#include "daemon/base/mutex.h"
#include "daemon/base/thread.h"
#include "gtest/gtest.h"

namespace ptc::sim {
namespace {

TEST(SchedulerTest, TimeJumpsToTheNextWakeUp) {
  Scheduler scheduler(1);
  EXPECT_TRUE(scheduler.Run([] { EXPECT_FALSE(Notification().Wait(absl::Hours(1000))); }));
  EXPECT_EQ(absl::ToInt64Hours(scheduler.elapsed()), 1000);
}

TEST(SchedulerTest, AMutexStaysHeldWhileItsThreadSleeps) {
  Mutex mutex;
  int count = 0;
  const auto add = [&] {
    const MutexLock lock(&mutex);
    const int before = count;
    Sleep(absl::Seconds(1));
    count = before + 1;
  };
  EXPECT_TRUE(Scheduler(1).Run([&] { const Thread first(add), second(add), third(add); }));
  EXPECT_EQ(count, 3);
}

TEST(SchedulerTest, PreemptionFindsAnUpdateThatIsLostBetweenTwoLocks) {
  std::set<int> counts;
  for (uint64_t seed = 0; seed < 20; ++seed) {
    Mutex mutex;
    int count = 0;
    const auto add = [&] {
      const int before = (MutexLock(&mutex), count);
      const MutexLock lock(&mutex);
      count = before + 1;
    };
    Scheduler scheduler(seed);
    scheduler.set_preemption(0.5);
    EXPECT_TRUE(scheduler.Run([&] { const Thread first(add), second(add); }));
    counts.insert(count);
  }
  EXPECT_EQ(counts, (std::set{1, 2}));
}

TEST(SchedulerTest, AFrozenProcessWakesLate) {
  Scheduler scheduler(1);
  const auto process = std::make_shared<Process>();
  absl::Duration woken;
  EXPECT_TRUE(scheduler.Run([&] {
    scheduler.Detach(process, [&] {
      Sleep(absl::Seconds(2));
      woken = scheduler.elapsed();
    });
    Sleep(absl::Seconds(1));
    process->frozen_until = Instant(absl::Seconds(7));
  }));
  EXPECT_EQ(woken, absl::Seconds(7));
}

}  // namespace
}  // namespace ptc::sim
