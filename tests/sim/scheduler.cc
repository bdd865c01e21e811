#include "tests/sim/scheduler.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <utility>

namespace ptc::sim {
namespace {

constexpr size_t kStackBytes = 512 << 10;
constexpr size_t kGuardBytes = 64 << 10;

// A guard splits the mapping, and a process may have only so many. So the first stacks get one.
void* MapStack(bool guarded) {
  void* stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  if (stack == MAP_FAILED || (guarded && mprotect(stack, kGuardBytes, PROT_NONE) != 0)) {
    std::perror("cannot make a stack");
    std::abort();
  }
  madvise(stack, kStackBytes, MADV_NOHUGEPAGE);
  return stack;
}

}  // namespace

struct Scheduler::Fiber {
  int64_t id = 0;
  std::shared_ptr<Process> process;
  absl::AnyInvocable<void()> body;
  ucontext_t context{};
  // Counts its waits.
  uint64_t wait = 0;
  int locks_held = 0;
  bool ended = false;
  std::shared_ptr<Fiber> joiner;
};

class Scheduler::Handle : public Started {
 public:
  Handle(Scheduler& scheduler, std::shared_ptr<Fiber> fiber)
      : scheduler_(scheduler), fiber_(std::move(fiber)) {}
  ~Handle() override {
    while (!fiber_->ended) {
      fiber_->joiner = scheduler_.current_;
      scheduler_.Park(Instant::InfiniteFuture());
    }
  }

 private:
  Scheduler& scheduler_;
  const std::shared_ptr<Fiber> fiber_;
};

Scheduler::Scheduler(uint64_t seed) : random_(seed) {}

Scheduler::~Scheduler() {
  for (void* stack : free_stacks_) munmap(stack, kStackBytes);
}

bool Scheduler::Run(absl::AnyInvocable<void()> main) {
  Replace(this);
  Detach(std::make_shared<Process>(), std::move(main));
  while (unfinished_ > 0 && !events_.empty() && Instant(elapsed()) < deadline_) {
    const Event event = events_.top();
    events_.pop();
    if (event.wait != event.fiber->wait) continue;
    now_ns_ = std::max(now_ns_, event.time_ns);
    if (const Instant thaw = event.fiber->process->frozen_until; thaw > Instant(elapsed())) {
      Schedule(event.fiber, thaw);
    } else {
      Resume(event.fiber);
    }
  }
  Replace(nullptr);
  return unfinished_ == 0;
}

void Scheduler::Resume(const std::shared_ptr<Fiber>& fiber) {
  constexpr uint64_t kPrime = 0x100000001b3;
  fingerprint_ = (fingerprint_ * kPrime + fiber->id) * kPrime + now_ns_;
  ++fiber->wait;
  current_ = fiber;
  swapcontext(&loop_, &fiber->context);
  current_.reset();
  if (!fiber->ended) return;
  --unfinished_;
  free_stacks_.push_back(fiber->context.uc_stack.ss_sp);
  if (fiber->joiner != nullptr) Unpark(std::move(fiber->joiner));
}

void Scheduler::Begin() {
  Fiber& fiber = *static_cast<Scheduler&>(Get()).current_;
  fiber.body();
  // What it has captured may wait while it is destroyed.
  fiber.body = nullptr;
  fiber.ended = true;
}

std::shared_ptr<Scheduler::Fiber> Scheduler::Spawn(std::shared_ptr<Process> process,
                                                   absl::AnyInvocable<void()> body) {
  auto fiber = std::make_shared<Fiber>();
  fiber->id = ++spawned_;
  fiber->process = std::move(process);
  fiber->body = std::move(body);
  if (free_stacks_.empty()) free_stacks_.push_back(MapStack(/*guarded=*/unfinished_ < 10'000));
  getcontext(&fiber->context);
  fiber->context.uc_stack = {.ss_sp = free_stacks_.back(), .ss_size = kStackBytes};
  free_stacks_.pop_back();
  fiber->context.uc_link = &loop_;
  makecontext(&fiber->context, &Scheduler::Begin, 0);
  ++unfinished_;
  Unpark(fiber);
  return fiber;
}

void Scheduler::Detach(std::shared_ptr<Process> process, absl::AnyInvocable<void()> body) {
  Spawn(std::move(process), std::move(body));
}

std::unique_ptr<Runtime::Started> Scheduler::Start(absl::AnyInvocable<void()> body) {
  return std::make_unique<Handle>(*this, Spawn(current_->process, std::move(body)));
}

void Scheduler::Enter(std::shared_ptr<Process> process) {
  current_->process = std::move(process);
  if (current_->process->frozen_until > Instant(elapsed())) Park(current_->process->frozen_until);
}

const Process& Scheduler::process() const { return *current_->process; }

void Scheduler::WithoutPreemption(const std::function<void()>& action) {
  ++current_->locks_held;
  action();
  --current_->locks_held;
}

void Scheduler::Schedule(std::shared_ptr<Fiber> fiber, Instant time) {
  const uint64_t wait = fiber->wait;
  events_.push({absl::ToInt64Nanoseconds(time.since_boot()), ++scheduled_, std::move(fiber), wait});
}

void Scheduler::Park(Instant deadline) {
  if (deadline != Instant::InfiniteFuture()) Schedule(current_, deadline);
  swapcontext(&current_->context, &loop_);
}

void Scheduler::Unpark(std::shared_ptr<Fiber> fiber) {
  // Threads that are woken together run in any order.
  Schedule(std::move(fiber), Instant(elapsed() + absl::Nanoseconds(Below(50'000))));
}

bool Scheduler::Chance(double probability) {
  return static_cast<double>(random_() >> 11) * 0x1p-53 < probability;
}

absl::Duration Scheduler::Between(absl::Duration least, absl::Duration most) {
  return least + absl::Nanoseconds(random_() % (absl::ToInt64Nanoseconds(most - least) + 1));
}

Instant Scheduler::Now() {
  // Or a loop that waits for the clock without sleeping would never end.
  ++now_ns_;
  return Instant(elapsed());
}

void Scheduler::Sleep(absl::Duration time) { Park(Now() + time); }

void Scheduler::Acquire(std::mutex& mutex) {
  while (!mutex.try_lock()) {
    lock_waiters_[&mutex].push_back(current_);
    Park(Instant::InfiniteFuture());
  }
  ++current_->locks_held;
}

void Scheduler::Lock(std::mutex& mutex) {
  if (current_->locks_held == 0 && Chance(preemption_)) {
    Sleep(Between(absl::ZeroDuration(), absl::Milliseconds(Chance(0.02) ? 100 : 1)));
  }
  Acquire(mutex);
}

void Scheduler::Unlock(std::mutex& mutex) {
  --current_->locks_held;
  mutex.unlock();
  if (lock_waiters_.empty()) return;
  if (auto waiters = lock_waiters_.extract(&mutex)) {
    for (std::shared_ptr<Fiber>& fiber : waiters.mapped()) Unpark(std::move(fiber));
  }
}

void Scheduler::Wait(std::condition_variable& signal, std::mutex& mutex, Instant deadline) {
  signal_waiters_[&signal] = current_;
  Unlock(mutex);
  Park(deadline);
  signal_waiters_.erase(&signal);
  Acquire(mutex);
}

void Scheduler::Wake(std::condition_variable& signal) {
  if (auto waiter = signal_waiters_.extract(&signal)) Unpark(std::move(waiter.mapped()));
}

void Scheduler::Reach(const char* fault_point) {
  if (on_reach_) on_reach_(fault_point);
}

}  // namespace ptc::sim
