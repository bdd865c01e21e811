#include "ptc/geometry/shard.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace ptc {

std::string Tensor::Key() const {
  // Names have no control characters.
  return owner_rank ? absl::StrCat(name, "\t", *owner_rank) : name;
}

int64_t Tensor::SizeBytes() const { return Volume(shape) * ElementBytes(dtype); }

absl::Status CheckTensorName(absl::string_view name) {
  constexpr size_t kMaxBytes = 1024;
  if (!name.empty() && name.size() <= kMaxBytes &&
      std::none_of(name.begin(), name.end(), absl::ascii_iscntrl)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat("'", absl::CHexEscape(name.substr(0, 100)),
                                                 "' is not a valid name; use 1 to ", kMaxBytes,
                                                 " bytes and no control characters"));
}

int64_t Shard::SizeBytes() const { return Volume(shape) * ElementBytes(dtype); }

}  // namespace ptc
