#include "daemon/base/mutex.h"

#include <vector>

#include "daemon/base/thread.h"
#include "gtest/gtest.h"

namespace ptc {
namespace {

TEST(MutexTest, ThreadsThatWaitForEachOtherTakeTurns) {
  constexpr int kThreads = 4;
  constexpr int kRounds = 500;
  Mutex mutex;
  int turn = 0;
  // It keeps the mutex between turns, so only its own wait can wake the next.
  const auto play = [&](int player) {
    const MutexLock lock(&mutex);
    for (int round = 0; round < kRounds; ++round) {
      EXPECT_TRUE(mutex.Await([&] { return turn % kThreads == player; }));
      ++turn;
    }
  };
  std::vector<Thread> threads(kThreads);
  for (int player = 0; player < kThreads; ++player) threads[player] = Thread(play, player);
  threads.clear();
  EXPECT_EQ(turn, kThreads * kRounds);
}

TEST(MutexTest, AWaitThatTimesOutHasLastedItsTime) {
  const Instant began = Now();
  EXPECT_FALSE(Notification().Wait(absl::Milliseconds(20)));
  EXPECT_GE(Now() - began, absl::Milliseconds(20));
}

TEST(ThreadTest, IsRunningUntilItsFunctionHasReturned) {
  Notification go;
  EXPECT_FALSE(Thread().running());
  Thread thread([&] { go.Wait(); });
  EXPECT_TRUE(thread.running());
  go.Notify();
  while (thread.running()) Sleep(absl::Milliseconds(1));
  EXPECT_TRUE(thread.joinable());
  thread.Join();
  EXPECT_FALSE(thread.joinable());
}

TEST(InstantTest, TheInfinitesStaySo) {
  EXPECT_EQ(Instant() + absl::Hours(1'000'000), Instant::InfinitePast());
  EXPECT_EQ(Now() + absl::InfiniteDuration(), Instant::InfiniteFuture());
  EXPECT_EQ(Instant::InfiniteFuture() - Now(), absl::InfiniteDuration());
  EXPECT_LT(Instant::InfinitePast(), Now());
}

}  // namespace
}  // namespace ptc
