// Which samples make up the global batch of each step, and which of them each data rank takes.
//
// The order is a stored format: a job that resumes under a later release must go on through the
// same permutation. Any change to it needs a new version beside this one.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"

namespace ptc {

inline constexpr int kSampleOrderVersion = 1;

// A pseudo-random permutation of [0, size), computed per position in constant memory.
class Permutation {
 public:
  Permutation(int64_t size, uint64_t key);

  // `position` is in [0, size).
  int64_t operator()(int64_t position) const;

 private:
  uint64_t size_;
  int low_bits_;
  int high_bits_;
  std::array<uint64_t, 10> round_keys_;
};

// The epochs of a dataset joined into one stream, and cut into batches. Immutable.
class SampleOrder {
 public:
  static constexpr int64_t kMaxGlobalBatch = 1 << 22;
  // A block-wise shuffle mixes the samples of this many blocks at a time.
  static constexpr int64_t kBlocksPerWindow = 16;

  struct BatchChange {
    int64_t step = 0;
    int64_t global_batch = 0;
  };
  struct Options {
    int64_t samples = 0;
    int64_t epochs = 1;
    uint64_t seed = 0;
    bool shuffle = true;
    // If positive, runs of this many consecutive samples are read at about the same time.
    int64_t shuffle_block = 0;
    int64_t first_step = 0;
    int64_t global_batch = 0;
    // In any order.
    std::vector<BatchChange> batch_changes;
  };
  // Half-open positions in the stream.
  struct Positions {
    int64_t begin = 0;
    int64_t end = 0;
  };

  // Fails with InvalidArgument, naming the option. The result may have no steps.
  static absl::StatusOr<SampleOrder> Create(Options options);

  // The steps that have a batch are [first_step, end_step).
  int64_t first_step() const { return phases_.front().step; }
  int64_t end_step() const { return end_step_; }
  // The samples of the last, incomplete batch.
  int64_t dropped_samples() const { return dropped_samples_; }

  // A step before the first counts as the first.
  int64_t GlobalBatch(int64_t step) const { return PhaseOf(step).global_batch; }
  // The sizes in force from `step` on, each with its first step. Empty if no batch is left.
  std::vector<BatchChange> BatchesFrom(int64_t step) const;

  // A rank's piece of the batch of a step that has one.
  Positions Share(int64_t step, int data_rank, int data_size) const;
  // Appends the numbers of the samples at `positions`.
  void AppendSamples(Positions positions, std::vector<int64_t>& samples) const;

 private:
  // Steps with one batch size.
  struct Phase {
    int64_t step;
    int64_t global_batch;
    int64_t position;
  };

  explicit SampleOrder(Options options);
  const Phase& PhaseOf(int64_t step) const;
  int64_t BlockwiseSample(int64_t position, uint64_t epoch_key) const;

  Options options_;
  std::vector<Phase> phases_;
  int64_t end_step_ = 0;
  int64_t dropped_samples_ = 0;
};

}  // namespace ptc
