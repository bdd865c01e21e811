// A double of the CUDA driver and of NCCL, for machines without a GPU. It is as strict as their
// documentation allows: what may be late is late, and what may block does.
//
// This header is what the double of NCCL uses of the double of CUDA.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <functional>
#include <string>

namespace ptc::gpu_double {

// Prints "BROKEN RULE: ..." and aborts.
[[noreturn]] void BrokenRule(const std::string& rule);

// The bytes behind device memory, which itself faults when it is touched. Null unless the whole
// range is in one allocation.
std::byte* Backing(CUdeviceptr address, size_t size_bytes);

// Kernels run after the earlier work of their stream, and one at a time in the order of launch.
CUresult LaunchKernel(CUstream stream, std::function<void()> kernel);

}  // namespace ptc::gpu_double
