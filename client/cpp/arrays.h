// A worker's arrays on their way to and from the daemon's blocks.
#pragma once

#include <span>
#include <vector>

#include "absl/status/status.h"
#include "client/cpp/job.h"
#include "ptc/v1/worker.pb.h"

namespace ptc::client {

// Fails, naming the array, unless its shape is valid and takes exactly `size_bytes`.
absl::Status CheckSize(const Array& array, size_t size_bytes);

v1::worker::Array ToProto(const Array& array);

// Both check the daemon's instructions against the memory on either side before they write.
absl::Status WriteSources(const std::vector<Source>& sources,
                          const std::vector<int64_t>& offsets_bytes, std::span<std::byte> block);
absl::Status FillTargets(const v1::worker::Loaded& loaded,
                         const std::vector<std::span<const std::byte>>& blocks,
                         const std::vector<Target>& targets);

// For a reply that breaks the protocol.
absl::Status BadReplyError();

}  // namespace ptc::client
