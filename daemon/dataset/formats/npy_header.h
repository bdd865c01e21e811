#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace ptc::dataset {

// The Python dictionary at the start of a .npy file.
struct NpyHeader {
  // The dtype as a Python literal, such as '<f4' with its quotes, or a list of fields.
  std::string descr;
  int64_t item_bytes = 0;
  bool fortran_order = false;
  std::vector<int64_t> shape;
};

// Fails with InvalidArgument, giving the remedy, also if the dtype holds Python objects.
absl::StatusOr<NpyHeader> ParseNpyHeader(std::string_view text);

// `factor` times all of `shape`. Fails if that overflows.
absl::StatusOr<int64_t> ArrayBytes(int64_t factor, const std::vector<int64_t>& shape);

}  // namespace ptc::dataset
