#include "gpu/device_copier.h"

namespace ptc::gpu {

MemoryKinds::MemoryKinds() = default;

bool MemoryKinds::OnlyOnDevice(const void* /*address*/) const { return false; }

absl::StatusOr<std::unique_ptr<DeviceCopier>> DeviceCopier::Create() {
  return absl::UnimplementedError("this library was built without cuda.h");
}

}  // namespace ptc::gpu
