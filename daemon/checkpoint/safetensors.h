// The header of a safetensors file: a 64-bit length, and that much JSON. The tensors follow it.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/dataset/input.h"
#include "ptc/geometry/shard.h"

namespace ptc::checkpoint {

struct StoredTensor {
  Tensor tensor;
  // From the start of the file.
  int64_t offset_bytes = 0;
};

// The file's tensors, in the order of their bytes. Fails with InvalidArgument, naming the file and
// the fault, unless they fill the file exactly.
absl::StatusOr<std::vector<StoredTensor>> ReadHeader(const dataset::Input& file);

// The texts in the header's "__metadata__", of a file that ReadHeader takes.
absl::StatusOr<std::map<std::string, std::string>> ReadMetadata(const dataset::Input& file);

struct Header {
  // How the file begins.
  std::string bytes;
  // For each tensor, from the start of the file. Each is a multiple of its element size.
  std::vector<int64_t> offsets_bytes;
  int64_t file_bytes = 0;
};

// The tensors have different names.
absl::StatusOr<Header> MakeHeader(absl::Span<const Tensor> tensors,
                                  const std::map<std::string, std::string>& metadata);

}  // namespace ptc::checkpoint
