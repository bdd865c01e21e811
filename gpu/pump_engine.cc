#include "gpu/pump_engine.h"

#include <poll.h>
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <thread>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"
#include "gpu/cuda_driver.h"
#include "gpu/nccl_library.h"
#include "gpu/pump_protocol.h"
#include "ptc/byte_size.h"

namespace ptc::gpu {
namespace {

using Kind = PumpMessage::Kind;

// What a GPU must have free for another link, so that the job on it does not run out.
constexpr int64_t kHeadroomBytes = int64_t{2} << 30;
constexpr int kSender = 0;
constexpr int kReceiver = 1;

// Nothing is freed but by the process's exit: freeing waits for the GPU, which may be stuck.
class Engine {
 public:
  explicit Engine(const CudaDriver& cuda) : cuda_(cuda) {}

  absl::Status Run() {
    PTC_RETURN_IF_ERROR(nccl_.status());
    PTC_RETURN_IF_ERROR(PTC_CALL(cuda_, cuInit, 0));
    PTC_RETURN_IF_ERROR(PTC_CALL(cuda_, cuDeviceGet, &device_, 0));
    while (true) {
      pollfd socket{.fd = kPumpSocket, .events = POLLIN};
      const timespec pause{.tv_nsec = 20'000};
      if (ppoll(&socket, 1, running_.empty() ? nullptr : &pause, nullptr) > 0) {
        PumpMessage message;
        if (!message.ReceiveFrom(kPumpSocket)) return absl::OkStatus();
        PTC_RETURN_IF_ERROR(Handle(message));
      }
      PTC_RETURN_IF_ERROR(Poll());
    }
  }

  // Ends the kernels that wait for a peer, and lets the peers know.
  void Abort() {
    // All at once, since one abort waits for the kernels of the other communicators.
    std::vector<std::jthread> aborts;
    absl::MutexLock lock(&mutex_);
    aborts.reserve(links_.size());
    for (const auto& [id, link] : links_) {
      aborts.emplace_back([this, comm = link.comm] {
        if (Enter().ok()) nccl_.ncclCommAbort(comm);
      });
    }
  }

 private:
  struct Link {
    ncclComm_t comm = nullptr;
    CUstream stream = nullptr;
  };
  struct Slot {
    std::byte* host = nullptr;
    CUdeviceptr device = 0;
    // The first of its two steps, the copy or NCCL's part, has ended.
    CUevent halfway = nullptr;
    CUevent done = nullptr;
  };

  absl::Status Handle(const PumpMessage& message) {
    if (message.kind == Kind::kTransfer) return Transfer(message);
    if (message.kind == Kind::kLook) return Describe();
    ncclUniqueId id{};
    if (message.kind == Kind::kJoin) {
      std::memcpy(&id, message.text_buffer.data(), sizeof(id));
    } else {
      PTC_RETURN_IF_ERROR(PTC_CALL(nccl_, ncclGetUniqueId, &id));
      PumpMessage{Kind::kInvitation, message.link}.SendTo(kPumpSocket,
                                                          {id.internal, sizeof(id.internal)});
    }
    PTC_RETURN_IF_ERROR(TakeGpu());
    // It blocks until the other end has joined, which may be never.
    std::thread([this, message, id] {
      const absl::Status status =
          Open(message.link, id, message.kind == Kind::kInvite ? kSender : kReceiver);
      PumpMessage{status.ok() ? Kind::kOpened : Kind::kRefused, message.link}.SendTo(
          kPumpSocket, std::string(status.message()));
    }).detach();
    return absl::OkStatus();
  }

  absl::Status Describe() {
    int mode = 0;
    PTC_RETURN_IF_ERROR(
        PTC_CALL(cuda_, cuDeviceGetAttribute, &mode, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, device_));
    if (mode != CU_COMPUTEMODE_DEFAULT) {
      return absl::FailedPreconditionError("the GPU's compute mode lets no two processes share it");
    }
    int version = 0;
    std::array<char, 128> name{};
    std::array<char, 32> bus{};
    PTC_RETURN_IF_ERROR(PTC_CALL(nccl_, ncclGetVersion, &version));
    PTC_RETURN_IF_ERROR(PTC_CALL(cuda_, cuDeviceGetName, name.data(), name.size(), device_));
    PTC_RETURN_IF_ERROR(PTC_CALL(cuda_, cuDeviceGetPCIBusId, bus.data(), bus.size(), device_));
    PumpMessage{Kind::kFound}.SendTo(
        kPumpSocket, absl::StrFormat("NCCL %d.%d.%d on the %s at %s", version / 10000,
                                     version / 100 % 100, version % 100, name.data(), bus.data()));
    return absl::OkStatus();
  }

  absl::Status Enter() const { return PTC_CALL(cuda_, cuCtxPushCurrent, context_); }

  absl::Status CheckHeadroom() const {
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    PTC_RETURN_IF_ERROR(PTC_CALL(cuda_, cuMemGetInfo, &free_bytes, &total_bytes));
    if (free_bytes >= kHeadroomBytes) return absl::OkStatus();
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the GPU has only %s free, which is left to its job", FormatBytes(free_bytes)));
  }

  absl::Status TakeGpu() {
    if (context_ != nullptr) return absl::OkStatus();
    PTC_RETURN_IF_ERROR(PTC_CALL(cuda_, cuDevicePrimaryCtxRetain, &context_, device_));
    PTC_RETURN_IF_ERROR(Enter());
    PTC_RETURN_IF_ERROR(CheckHeadroom());
    constexpr int64_t kBytes = kSlots * kSlotBytes;
    void* host = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_SHARED, kPumpMemory, 0);
    if (host == MAP_FAILED) return absl::ErrnoToStatus(errno, "cannot map the slots");
    CUdeviceptr device = 0;
    PTC_RETURN_IF_ERROR(PTC_CALL(cuda_, cuMemHostRegister, host, kBytes, 0));
    PTC_RETURN_IF_ERROR(PTC_CALL(cuda_, cuMemAlloc, &device, kBytes));
    PTC_RETURN_IF_ERROR(PTC_CALL(cuda_, cuStreamCreate, &uploads_, CU_STREAM_NON_BLOCKING));
    PTC_RETURN_IF_ERROR(PTC_CALL(cuda_, cuStreamCreate, &downloads_, CU_STREAM_NON_BLOCKING));
    for (int i = 0; i < kSlots; ++i) {
      Slot& slot = slots_[i];
      slot.host = static_cast<std::byte*>(host) + i * kSlotBytes;
      slot.device = device + i * kSlotBytes;
      PTC_RETURN_IF_ERROR(PTC_CALL(cuda_, cuEventCreate, &slot.halfway, CU_EVENT_DISABLE_TIMING));
      PTC_RETURN_IF_ERROR(PTC_CALL(cuda_, cuEventCreate, &slot.done, CU_EVENT_DISABLE_TIMING));
    }
    return absl::OkStatus();
  }

  absl::Status Open(uint64_t number, const ncclUniqueId& id, int rank) {
    Link link;
    PTC_RETURN_IF_ERROR(Enter());
    PTC_RETURN_IF_ERROR(CheckHeadroom());
    PTC_RETURN_IF_ERROR(PTC_CALL(cuda_, cuStreamCreate, &link.stream, CU_STREAM_NON_BLOCKING));
    PTC_RETURN_IF_ERROR(PTC_CALL(nccl_, ncclCommInitRank, &link.comm, 2, id, rank));
    absl::MutexLock lock(&mutex_);
    links_[number] = link;
    return absl::OkStatus();
  }

  // The copies have streams of their own, so they overlap the transfers of other slots.
  absl::Status Transfer(const PumpMessage& message) {
    const Link link = [&] {
      absl::MutexLock lock(&mutex_);
      return links_.at(message.link);
    }();
    const Slot& slot = slots_.at(message.slot);
    const size_t size = message.size_bytes;
    void* buffer = reinterpret_cast<void*>(slot.device);  // NOLINT(performance-no-int-to-ptr)
    running_[message.slot] = link.comm;
    if (message.slot < kSendSlots) {
      PTC_RETURN_IF_ERROR(
          PTC_CALL(cuda_, cuMemcpyHtoDAsync, slot.device, slot.host, size, uploads_));
      PTC_RETURN_IF_ERROR(Chain(uploads_, slot.halfway, link.stream));
      PTC_RETURN_IF_ERROR(
          PTC_CALL(nccl_, ncclSend, buffer, size, ncclUint8, kReceiver, link.comm, link.stream));
      return PTC_CALL(cuda_, cuEventRecord, slot.done, link.stream);
    }
    PTC_RETURN_IF_ERROR(
        PTC_CALL(nccl_, ncclRecv, buffer, size, ncclUint8, kSender, link.comm, link.stream));
    PTC_RETURN_IF_ERROR(Chain(link.stream, slot.halfway, downloads_));
    PTC_RETURN_IF_ERROR(
        PTC_CALL(cuda_, cuMemcpyDtoHAsync, slot.host, slot.device, size, downloads_));
    return PTC_CALL(cuda_, cuEventRecord, slot.done, downloads_);
  }

  absl::Status Chain(CUstream first, CUevent event, CUstream second) const {
    PTC_RETURN_IF_ERROR(PTC_CALL(cuda_, cuEventRecord, event, first));
    return PTC_CALL(cuda_, cuStreamWaitEvent, second, event, 0);
  }

  // Only links with a transfer are asked for errors: an idle one's peer is free to go.
  absl::Status Poll() {
    for (auto it = running_.begin(); it != running_.end();) {
      const auto [slot, comm] = *it;
      const CUresult state = cuda_.cuEventQuery(slots_[slot].done);
      if (state == CUDA_ERROR_NOT_READY) {
        ncclResult_t error = ncclSuccess;
        PTC_RETURN_IF_ERROR(PTC_CALL(nccl_, ncclCommGetAsyncError, comm, &error));
        PTC_RETURN_IF_ERROR(nccl_.Check(error, "a transfer failed"));
        ++it;
        continue;
      }
      PTC_RETURN_IF_ERROR(cuda_.Check(state, "cuEventQuery"));
      PumpMessage{.kind = Kind::kDone, .slot = slot}.SendTo(kPumpSocket);
      it = running_.erase(it);
    }
    return absl::OkStatus();
  }

  const CudaDriver& cuda_;
  const NcclLibrary nccl_;
  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
  CUstream uploads_ = nullptr;
  CUstream downloads_ = nullptr;
  std::array<Slot, kSlots> slots_;
  // By slot.
  std::map<int, ncclComm_t> running_;
  absl::Mutex mutex_;
  std::map<uint64_t, Link> links_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

void RunPumpEngine(absl::FunctionRef<void(const absl::Status&)> report) {
  const absl::StatusOr<const CudaDriver*> cuda = CudaDriver::Get();
  if (!cuda.ok()) return report(cuda.status());
  // Never destroyed, since threads that open links may outlast this call.
  static auto* const engine = new Engine(**cuda);
  report(engine->Run());
  engine->Abort();
}

}  // namespace ptc::gpu
