#include "gpu/pump_engine.h"

namespace ptc::gpu {

void RunPumpEngine(absl::FunctionRef<void(const absl::Status&)> report) {
  report(absl::UnimplementedError("this ptcd was built without nccl.h and cuda.h"));
}

}  // namespace ptc::gpu
