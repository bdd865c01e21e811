#include "gpu/cuda_driver.h"

#include "absl/strings/str_format.h"

namespace ptc::gpu {

absl::StatusOr<const CudaDriver*> CudaDriver::Get() {
  static const CudaDriver* const driver = new CudaDriver();
  PTC_RETURN_IF_ERROR(driver->status());
  return driver;
}

absl::Status CudaDriver::Check(CUresult result, const char* function) const {
  if (result == CUDA_SUCCESS) return absl::OkStatus();
  const char* text = nullptr;
  cuGetErrorString(result, &text);
  return {result == CUDA_ERROR_OUT_OF_MEMORY ? absl::StatusCode::kResourceExhausted
                                             : absl::StatusCode::kInternal,
          absl::StrFormat("%s: %s (CUDA error %d)", function, text == nullptr ? "unknown" : text,
                          result)};
}

}  // namespace ptc::gpu
