// Copies between a worker's CUDA memory and shared memory. CUDA is loaded only when it is used.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "ptc/geometry/strided_copy.h"

namespace ptc::gpu {

// Tells CUDA memory from host memory. Cheap, and does not start CUDA in a process that has not.
class MemoryKinds {
 public:
  MemoryKinds();
  // False for memory that the processor can touch, managed memory included.
  bool OnlyOnDevice(const void* address) const;

 private:
  // Unused in a build without cuda.h.
  [[maybe_unused]] bool cuda_loaded_ = false;
};

// Copies that run in the order of their streams, which are cudaStream_t. For one thread.
class DeviceCopier {
 public:
  static absl::StatusOr<std::unique_ptr<DeviceCopier>> Create();
  // Waits for the copies, so that none outlives the memory that it uses.
  virtual ~DeviceCopier() = default;

  // Fails with InvalidArgument unless both ends of `device` are CUDA memory.
  virtual absl::Status Check(std::span<const std::byte> device) = 0;

  // Keeps `host` registered as pinned memory for as long as the result lives, which must not be
  // longer than it is mapped. Null if the driver refuses: copies then work, but more slowly. It
  // follows a Check, whose GPU it uses.
  virtual std::shared_ptr<void> Pin(std::span<std::byte> host) = 0;

  virtual absl::Status Download(std::span<const std::byte> device, std::byte* host,
                                void* stream) = 0;
  virtual absl::Status Upload(const Copy& copy, const std::byte* host, std::byte* device,
                              void* stream) = 0;
  virtual absl::Status Zero(std::span<std::byte> device, void* stream) = 0;

  // Returns once all copies have ended.
  virtual absl::Status Finish() = 0;
};

}  // namespace ptc::gpu
