// The libFuzzer target of the safetensors header; see ../dataset/fuzz.py.
#include <algorithm>
#include <cstdlib>
#include <string>
#include <vector>

#include "daemon/checkpoint/safetensors.h"
#include "tests/daemon/dataset/memory_input.h"

namespace ptc::checkpoint {
namespace {

void Require(bool condition) {
  if (!condition) std::abort();
}

// A file is refused as bad input, or its tensors lie within it and can be written and read again.
void Check(const std::string& bytes) {
  const auto stored = ReadHeader(dataset::MemoryInput("a", bytes));
  if (!stored.ok()) return Require(absl::IsInvalidArgument(stored.status()));
  std::vector<Tensor> tensors;
  for (const auto& [tensor, offset] : *stored) {
    Require(offset > 0 && offset + tensor.SizeBytes() <= bytes.size());
    tensors.push_back(tensor);
  }
  absl::StatusOr<Header> header = MakeHeader(tensors, {});
  Require(header.ok());
  header->bytes.resize(header->file_bytes);
  const auto again = ReadHeader(dataset::MemoryInput("b", header->bytes));
  Require(again.ok() && std::ranges::is_permutation(*again, tensors, {}, &StoredTensor::tensor));
}

}  // namespace
}  // namespace ptc::checkpoint

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  std::string bytes(data, size);
  ptc::checkpoint::Check(bytes);
  // Few mutations of the JSON would keep its length.
  if (const size_t last = bytes.rfind("}}"); last != std::string::npos && last >= 8) {
    std::string repaired;
    ptc::dataset::AppendInteger<uint64_t>(repaired, last + 2 - 8);
    ptc::checkpoint::Check(repaired + bytes.substr(8));
  }
  return 0;
}
