#pragma once

#include <nccl.h>

#include "absl/status/status.h"
#include "gpu/shared_library.h"

namespace ptc::gpu {

struct NcclLibrary : SharedLibrary {
  NcclLibrary() : SharedLibrary("libnccl.so.2") {}

  absl::Status Check(ncclResult_t result, const char* function) const;

  PTC_LIBRARY_FUNCTION(ncclGetVersion);
  PTC_LIBRARY_FUNCTION(ncclGetErrorString);
  PTC_LIBRARY_FUNCTION(ncclGetLastError);
  PTC_LIBRARY_FUNCTION(ncclGetUniqueId);
  PTC_LIBRARY_FUNCTION(ncclCommInitRank);
  PTC_LIBRARY_FUNCTION(ncclCommGetAsyncError);
  PTC_LIBRARY_FUNCTION(ncclCommAbort);
  PTC_LIBRARY_FUNCTION(ncclSend);
  PTC_LIBRARY_FUNCTION(ncclRecv);
};

}  // namespace ptc::gpu
