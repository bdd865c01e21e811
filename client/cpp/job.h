// The C++ library for workers. Link ptc::client.
//
//   PTC_ASSIGN_OR_RETURN(auto job, ptc::client::Job::Attach({}));
//   const ptc::client::Array weight{.name = "weight", .dtype = ptc::DType::kF32, .shape = {4, 8}};
//   PTC_ASSIGN_OR_RETURN(auto loaded, job.Load({{weight, std::as_writable_bytes(values)}}));
//   for (int64_t step = loaded.step.value_or(0) + 1; step <= steps; ++step) {
//     Train(values);
//     PTC_ASSIGN_OR_RETURN(bool stop, job.ShouldStop(step));
//     if (!stop) continue;
//     PTC_RETURN_IF_ERROR(job.Save(step, {{weight, std::as_bytes(values)}}));
//     PTC_ASSIGN_OR_RETURN(bool left, job.Leave());
//     if (left) break;
//   }
//   return job.Close();
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "ptc/dtype.h"

namespace ptc::client {

// Twice the time that a rescale gives the workers by default.
inline constexpr absl::Duration kDefaultTimeout = absl::Minutes(10);

// A box of a tensor, and where its first element is in the local array. In elements.
struct PlacedBox {
  std::vector<int64_t> global_offset;
  std::vector<int64_t> shape;
  std::vector<int64_t> local_offset;

  friend bool operator==(const PlacedBox&, const PlacedBox&) = default;
};

// Describes one of a worker's arrays, which is contiguous and row-major.
struct Array {
  enum class Kind {
    kBare,     // Follows the spec's rules; replicated if none applies.
    kStated,   // Holds `boxes` of a tensor of `global_shape`. The rest is padding, loaded as zeros.
    kPerRank,  // Whole, and different on each rank.
  };

  std::string name;
  DType dtype = DType::kU8;
  std::vector<int64_t> shape;
  Kind kind = Kind::kBare;
  std::vector<int64_t> global_shape;
  std::vector<PlacedBox> boxes;
  // A serialised value: U8 bytes, which no rule splits. Not for a stated array.
  bool opaque = false;

  friend bool operator==(const Array&, const Array&) = default;
};

// An array and exactly its bytes: to save from, and to load into. Bytes in CUDA memory need a
// cudaStream_t, for which nullptr is the default stream. They are copied after the work that is
// queued there, and the copy has ended when the call returns.
struct Source {
  Array array;
  std::span<const std::byte> bytes;
  std::optional<void*> cuda_stream;
};
struct Target {
  Array array;
  std::span<std::byte> bytes;
  std::optional<void*> cuda_stream;
};

struct Tensor {
  std::string name;
  DType dtype = DType::kU8;
  // Of the whole tensor.
  std::vector<int64_t> shape;
  bool opaque = false;
  bool per_rank = false;
};

struct Snapshot {
  int64_t step = 0;
  // Of the per-rank tensors, only this rank's.
  std::vector<Tensor> tensors;
};

struct Loaded {
  // Null, with no target changed, if the job has never committed a snapshot.
  std::optional<int64_t> step;
  // Per-rank values that this rank did not save, since it did not exist. They are left unchanged.
  std::vector<std::string> absent;
  // What the node had to fetch from other nodes.
  int64_t fetched_bytes = 0;
};

struct AttachOptions {
  // By default PTC_JOB.
  std::string job;
  // By default RANK.
  std::optional<int> rank;
  // "unix:PATH". By default PTC_ENDPOINT, else the socket of a plain ptcd.
  std::string endpoint;
  // Waits until this generation begins. By default PTC_GENERATION.
  std::optional<int64_t> generation;
  // With a generation: returns once its mesh is known, and lets the next call do the waiting.
  bool early = false;
  // Takes no rank and fences no one. Bare arrays are then whole tensors.
  bool read_only = false;
  absl::Duration timeout = kDefaultTimeout;
  // Gets the daemon's warnings, during the call that brings them. By default they go to stderr.
  std::function<void(const std::string&)> on_warning;
};

// A worker's place in its job.
struct Membership {
  struct Axis {
    std::string name;
    int size = 1;
    // This rank's coordinate.
    int index = 0;
  };

  std::string job;
  // Null if read-only.
  std::optional<int> rank;
  int64_t generation = 0;
  // Every axis, those of size 1 too, from the slowest to the fastest.
  std::vector<Axis> mesh;
  // Which of `data_size` shares of each batch this rank reads.
  int data_rank = 0;
  int data_size = 1;
  // Null if the generation starts from no snapshot, or had not begun at an early attach.
  std::optional<int64_t> start_step;
  // This node's mount point; empty if it has none.
  std::string mount;
};

// One attachment. For one thread at a time, and not for a forked child.
//
// Calls fail with Aborted once the generation has ended (the worker is fenced, and should exit),
// ResourceExhausted if the arena is full, and DeadlineExceeded after their timeout. If the daemon
// restarts, a call waits for it for up to 30 seconds, and then fails with Unavailable. After any
// error but Aborted the attachment is still good.
class Job {
 public:
  // A rank's second attach counts as a restart, and fences the current generation's workers.
  static absl::StatusOr<Job> Attach(const AttachOptions& options);

  Job(Job&&) noexcept;
  Job& operator=(Job&&) noexcept;
  // Closes, and reports a failure to do so as a warning.
  ~Job();

  const Membership& membership() const;

  // Saves this rank's part of the snapshot after `step` global batches. Steps must rise. Returns
  // once the bytes are copied, and waits only for memory, never for other ranks.
  absl::Status Save(int64_t step, const std::vector<Source>& sources,
                    absl::Duration timeout = kDefaultTimeout);
  // Returns once the snapshot has committed.
  absl::Status Wait(int64_t step, absl::Duration timeout = kDefaultTimeout);

  // Without a `step`, both take the generation's start snapshot until this rank has saved, and then
  // the latest. Null if the job has never committed one.
  absl::StatusOr<std::optional<Snapshot>> Describe(std::optional<int64_t> step = std::nullopt,
                                                   absl::Duration timeout = kDefaultTimeout);
  // On failure no target has changed, unless it is CUDA that failed.
  absl::StatusOr<Loaded> Load(const std::vector<Target>& targets,
                              std::optional<int64_t> step = std::nullopt,
                              absl::Duration timeout = kDefaultTimeout);

  // Every rank calls this after every step. If it is true, which it is at the same step on all,
  // save that step and leave. A call that is repeated for a step gets the same answer.
  absl::StatusOr<bool> ShouldStop(int64_t step, absl::Duration timeout = kDefaultTimeout);
  // True once the rescale has committed: exit. False if it was aborted: train on.
  absl::StatusOr<bool> Leave(absl::Duration timeout = kDefaultTimeout);

  // Ends the attachment, and fails if the last save may not reach the job. Safe to repeat; other
  // calls then fail with FailedPrecondition.
  absl::Status Close(absl::Duration timeout = absl::Minutes(1));

 private:
  struct State;
  explicit Job(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace ptc::client
