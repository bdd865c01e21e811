#pragma once

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace ptc::gpu {

// The work of a pump's child process: all of the daemon's CUDA and NCCL calls. Follows the messages
// of pump_protocol.h until the socket closes or a call fails, reports which, and aborts the
// communicators. The process must then exit, which is what frees the GPU.
void RunPumpEngine(absl::FunctionRef<void(const absl::Status&)> report);

}  // namespace ptc::gpu
