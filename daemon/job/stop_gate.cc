#include "daemon/job/stop_gate.h"

#include <algorithm>

namespace ptc {

void StopGate::Update(const v1::JobRecord& job) {
  absl::MutexLock lock(&mutex_);
  if (job.generation().number() != current_.number) {
    previous_ = std::exchange(current_, {.number = job.generation().number()});
    previous_.held_until.reset();
    for (const v1::GenerationRecord& past : job.past_generations()) {
      if (past.number() == previous_.number) {
        previous_.stops.assign(past.stops().begin(), past.stops().end());
      }
    }
  }
  current_.stops.assign(job.generation().stops().begin(), job.generation().stops().end());
  const bool preparing = job.rescale().operation().state() == v1::Operation::PREPARING;
  const int64_t undecided = preparing ? job.rescale().number() : 0;
  if (std::exchange(undecided_, undecided) != undecided) current_.held_until.reset();
}

void StopGate::Attached(int64_t generation, int rank) {
  absl::MutexLock lock(&mutex_);
  if (generation == current_.number) current_.ranks[rank] = {};
}

void StopGate::Saved(int64_t generation, int rank, int64_t step) {
  absl::MutexLock lock(&mutex_);
  if (generation == current_.number) current_.ranks[rank].saved_step = step;
}

void StopGate::Detached(int64_t generation, int rank) {
  absl::MutexLock lock(&mutex_);
  if (generation == current_.number) current_.ranks[rank].attached = false;
}

void StopGate::Hold(int64_t operation, absl::Time now) {
  absl::MutexLock lock(&mutex_);
  if (operation == undecided_ && operation != current_.missed && !current_.held_until) {
    current_.held_until = now + kHoldLimit;
  }
}

v1::WorkersReply StopGate::Describe(int64_t operation, absl::Time now) const {
  absl::MutexLock lock(&mutex_);
  v1::WorkersReply reply;
  for (const auto& [number, rank] : current_.ranks) {
    if (rank.attached) {
      reply.set_attached(reply.attached() + 1);
    } else if (!reply.has_last_possible_step() || rank.saved_step < reply.last_possible_step()) {
      reply.set_last_possible_step(rank.saved_step);
    }
  }
  if (current_.passed_step) reply.set_passed_step(*current_.passed_step);
  if (current_.told.operation == operation) {
    reply.set_stopped_step(current_.told.step);
    reply.set_stopped_seconds(absl::ToDoubleSeconds(now - current_.told.time));
  }
  reply.set_missed(current_.missed == operation);
  return reply;
}

std::optional<int64_t> StopGate::Pass(int64_t generation, int rank, int64_t step, absl::Time now) {
  absl::MutexLock lock(&mutex_);
  Generation& state = generation == previous_.number ? previous_ : current_;
  if (generation != state.number) return 0;
  if (state.held_until) {
    if (now < *state.held_until) return std::nullopt;
    state.held_until.reset();
    state.missed = undecided_;
  }
  state.passed_step = std::max(state.passed_step.value_or(step), step);

  int64_t& stopped_for = state.ranks[rank].stopped_for;
  int64_t due = 0;
  for (const v1::GenerationRecord::Stop& stop : state.stops) {
    if (stop.operation() > stopped_for && stop.step() <= step && stop.operation() != state.missed) {
      due = stopped_for = stop.operation();
    }
  }
  if (due > state.told.operation) state.told = {due, step, now};
  return due;
}

}  // namespace ptc
