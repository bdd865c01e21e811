// A worker's arrays on their way to and from the daemon's blocks.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "client/cpp/job.h"
#include "gpu/device_copier.h"
#include "ptc/v1/worker.pb.h"

namespace ptc::client {

// Both fail, naming the array, unless each has a valid shape that takes exactly its bytes, and a
// stream if and only if those are in CUDA memory. The result is null if none is.
using Copier = std::unique_ptr<gpu::DeviceCopier>;
absl::StatusOr<Copier> CheckArrays(const std::vector<Source>& sources);
absl::StatusOr<Copier> CheckArrays(const std::vector<Target>& targets);

v1::worker::Array ToProto(const Array& array);

// Both check the daemon's instructions against the memory on either side before they write.
absl::Status WriteSources(const std::vector<Source>& sources,
                          const std::vector<int64_t>& offsets_bytes, std::span<std::byte> block,
                          gpu::DeviceCopier* copier);
absl::Status FillTargets(const v1::worker::Loaded& loaded,
                         const std::vector<std::span<const std::byte>>& blocks,
                         const std::vector<Target>& targets, gpu::DeviceCopier* copier);

// For a reply that breaks the protocol.
absl::Status BadReplyError();

}  // namespace ptc::client
