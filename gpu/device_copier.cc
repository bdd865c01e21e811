#include "gpu/device_copier.h"

#include <dlfcn.h>

#include <array>
#include <limits>
#include <map>
#include <set>
#include <utility>

#include "gpu/cuda_driver.h"

namespace ptc::gpu {
namespace {

CUdeviceptr AsDevice(const void* address) { return reinterpret_cast<CUdeviceptr>(address); }

struct Whereabouts {
  unsigned type = 0;
  unsigned managed = 0;
  int ordinal = 0;
  // Null for memory from a pool, or mapped by hand.
  CUcontext context = nullptr;
};

// All zero for memory that CUDA does not know.
Whereabouts Locate(const CudaDriver& cuda, const void* address) {
  Whereabouts where;
  std::array names = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                      CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_CONTEXT};
  std::array<void*, 4> values = {&where.type, &where.managed, &where.ordinal,
                                 static_cast<void*>(&where.context)};
  const CUresult result =
      cuda.cuPointerGetAttributes(names.size(), names.data(), values.data(), AsDevice(address));
  return result == CUDA_SUCCESS ? where : Whereabouts{};
}

// Runs `work` in `context`, and leaves the thread's own context as it was.
template <typename Work>
absl::Status Within(const CudaDriver& cuda, CUcontext context, Work work) {
  PTC_RETURN_IF_ERROR(PTC_CALL(cuda, cuCtxPushCurrent, context));
  absl::Status status = work();
  cuda.cuCtxPopCurrent(&context);
  return status;
}

class CudaCopier : public DeviceCopier {
 public:
  explicit CudaCopier(const CudaDriver& cuda) : cuda_(cuda) {}
  ~CudaCopier() override { CudaCopier::Finish().IgnoreError(); }

  absl::Status Check(std::span<const std::byte> device) override {
    for (const std::byte* end : {&device.front(), &device.back()}) {
      if (Locate(cuda_, end).type != CU_MEMORYTYPE_DEVICE) {
        return absl::InvalidArgumentError("it has a CUDA stream, but is not all in CUDA memory");
      }
    }
    checked_ = device.data();
    return absl::OkStatus();
  }

  std::shared_ptr<void> Pin(std::span<std::byte> host) override {
    const absl::StatusOr<Context> context = ContextOf(checked_);
    if (!context.ok()) return nullptr;
    const absl::Status status = Within(cuda_, context->get(), [&] {
      return PTC_CALL(cuda_, cuMemHostRegister, host.data(), host.size(),
                      CU_MEMHOSTREGISTER_PORTABLE);
    });
    if (!status.ok()) return nullptr;
    return {static_cast<void*>(host.data()), [&cuda = cuda_, context = *context](void* address) {
              Within(cuda, context.get(), [&] {
                return PTC_CALL(cuda, cuMemHostUnregister, address);
              }).IgnoreError();
            }};
  }

  absl::Status Download(std::span<const std::byte> device, std::byte* host, void* stream) override {
    return Enqueue(device.data(), stream, [&](CUstream queue) {
      return PTC_CALL(cuda_, cuMemcpyDtoHAsync, host, AsDevice(device.data()), device.size(),
                      queue);
    });
  }

  absl::Status Upload(const Copy& copy, const std::byte* host, std::byte* device,
                      void* stream) override {
    return Enqueue(device, stream, [&](CUstream queue) {
      return UploadFrom(copy, 0, host + copy.source_offset_bytes,
                        AsDevice(device) + copy.target_offset_bytes, queue);
    });
  }

  absl::Status Zero(std::span<std::byte> device, void* stream) override {
    return Enqueue(device.data(), stream, [&](CUstream queue) {
      return PTC_CALL(cuda_, cuMemsetD8Async, AsDevice(device.data()), 0, device.size(), queue);
    });
  }

  absl::Status Finish() override {
    absl::Status status;
    for (const auto& [context, stream] : std::exchange(streams_, {})) {
      status.Update(
          Within(cuda_, context, [&] { return PTC_CALL(cuda_, cuStreamSynchronize, stream); }));
    }
    return status;
  }

 private:
  using Context = std::shared_ptr<CUctx_st>;

  absl::StatusOr<Context> ContextOf(const void* device) {
    const Whereabouts where = Locate(cuda_, device);
    if (where.context != nullptr) return Context(Context(), where.context);
    Context& primary = primaries_[where.ordinal];
    if (primary == nullptr) {
      CUdevice gpu = 0;
      CUcontext context = nullptr;
      PTC_RETURN_IF_ERROR(PTC_CALL(cuda_, cuDeviceGet, &gpu, where.ordinal));
      PTC_RETURN_IF_ERROR(PTC_CALL(cuda_, cuDevicePrimaryCtxRetain, &context, gpu));
      primary.reset(context,
                    [&cuda = cuda_, gpu](CUcontext) { cuda.cuDevicePrimaryCtxRelease(gpu); });
    }
    return primary;
  }

  template <typename Work>
  absl::Status Enqueue(const void* device, void* stream, Work work) {
    PTC_ASSIGN_OR_RETURN(const Context context, ContextOf(device));
    streams_.emplace(context.get(), static_cast<CUstream>(stream));
    return Within(cuda_, context.get(), [&] { return work(static_cast<CUstream>(stream)); });
  }

  absl::Status UploadFrom(const Copy& copy, size_t dim, const std::byte* host, CUdeviceptr device,
                          CUstream stream) const {
    if (dim == copy.counts.size()) {
      return PTC_CALL(cuda_, cuMemcpyHtoDAsync, device, host, copy.run_bytes, stream);
    }
    const int64_t host_stride = copy.source_strides_bytes[dim];
    const int64_t device_stride = copy.target_strides_bytes[dim];
    // The limits of a pitch.
    if (dim + 1 == copy.counts.size() && std::min(host_stride, device_stride) >= copy.run_bytes &&
        std::max(host_stride, device_stride) <= std::numeric_limits<int32_t>::max()) {
      const CUDA_MEMCPY2D rows = {.srcMemoryType = CU_MEMORYTYPE_HOST,
                                  .srcHost = host,
                                  .srcPitch = static_cast<size_t>(host_stride),
                                  .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                                  .dstDevice = device,
                                  .dstPitch = static_cast<size_t>(device_stride),
                                  .WidthInBytes = static_cast<size_t>(copy.run_bytes),
                                  .Height = static_cast<size_t>(copy.counts[dim])};
      return PTC_CALL(cuda_, cuMemcpy2DAsync, &rows, stream);
    }
    for (int64_t i = 0; i < copy.counts[dim]; ++i) {
      PTC_RETURN_IF_ERROR(
          UploadFrom(copy, dim + 1, host + i * host_stride, device + i * device_stride, stream));
    }
    return absl::OkStatus();
  }

  const CudaDriver& cuda_;
  const void* checked_ = nullptr;
  // By device ordinal.
  std::map<int, Context> primaries_;
  std::set<std::pair<CUcontext, CUstream>> streams_;
};

}  // namespace

MemoryKinds::MemoryKinds() {
  void* library = dlopen(CudaDriver::kFile, RTLD_NOW | RTLD_NOLOAD);
  if (library == nullptr) return;
  cuda_loaded_ = CudaDriver::Get().ok();
  dlclose(library);
}

bool MemoryKinds::OnlyOnDevice(const void* address) const {
  if (!cuda_loaded_) return false;
  const Whereabouts where = Locate(**CudaDriver::Get(), address);
  return where.type == CU_MEMORYTYPE_DEVICE && where.managed == 0;
}

absl::StatusOr<std::unique_ptr<DeviceCopier>> DeviceCopier::Create() {
  PTC_ASSIGN_OR_RETURN(const CudaDriver* cuda, CudaDriver::Get());
  return std::make_unique<CudaCopier>(*cuda);
}

}  // namespace ptc::gpu
