#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/checkpoint/safetensors.h"
#include "daemon/checkpoint/user_files.h"

namespace ptc::checkpoint {

struct ModelFile {
  std::string path;
  dataset::Stamp stamp;
  std::vector<StoredTensor> tensors;
  std::map<std::string, std::string> metadata;
};

// Reads the headers of the model at `path`: a safetensors file, the index of a sharded model, or a
// folder that has one of those. No tensor is in two files, and none of the index's is missing.
absl::StatusOr<std::vector<ModelFile>> ReadModelFiles(const UserFiles& files,
                                                      const std::string& path);

}  // namespace ptc::checkpoint
