#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace ptc {

// The whole-byte dtypes of safetensors. Formats store their names, never these numbers.
enum class DType {
  kBool,
  kU8,
  kI8,
  kF8E5M2,
  kF8E4M3,
  kF8E8M0,
  kF8E4M3Fnuz,
  kF8E5M2Fnuz,
  kI16,
  kU16,
  kF16,
  kBF16,
  kI32,
  kU32,
  kF32,
  kC64,
  kF64,
  kI64,
  kU64,
};

// Also reads the names that PyTorch and numpy use, such as "float32" and "torch.bfloat16".
absl::StatusOr<DType> ParseDType(absl::string_view name);
// The name in safetensors, such as "BF16".
std::string ToString(DType dtype);
int ElementBytes(DType dtype);

}  // namespace ptc
