#include "gpu/nccl_library.h"

#include "absl/strings/str_cat.h"

namespace ptc::gpu {

absl::Status NcclLibrary::Check(ncclResult_t result, const char* function) const {
  if (result == ncclSuccess) return absl::OkStatus();
  const std::string detail = ncclGetLastError(nullptr);
  return absl::InternalError(
      absl::StrCat(function, ": ", detail.empty() ? ncclGetErrorString(result) : detail));
}

}  // namespace ptc::gpu
