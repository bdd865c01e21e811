// The double of libnccl.so.2: communicators of two ranks, over a Unix socket.
//
// Making one blocks until both ranks do, and so does the first transfer. A send and a receive match
// in their order, must have equal sizes, and each holds its GPU until the other runs. A lost peer
// leaves the kernel hanging, with an asynchronous error, until the communicator is aborted.
//
// DOUBLE_NCCL_FAULT=KIND:N strikes at the process's Nth transfer. KIND is hang, error, crash or
// damage. DOUBLE_NCCL_FAULT=refuse fails every communicator.
#include <nccl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <random>
#include <thread>
#include <utility>

#include "tests/gpu/double/double.h"

// NOLINTBEGIN(readability-identifier-naming): NCCL's names.
struct ncclComm {
  int socket = -1;
  int rank = 0;
  bool connected = false;
  std::mutex calling;
  std::atomic<bool> aborted = false;
  std::atomic<ncclResult_t> error = ncclSuccess;
};

namespace ptc::gpu_double {
namespace {

// What an ncclUniqueId holds.
struct Meeting {
  sockaddr_un address;
  pid_t host;
  int listener;
};
static_assert(sizeof(Meeting) <= sizeof(ncclUniqueId));

struct Header {
  size_t size_bytes;
  size_t sends;
};

bool Write(int socket, const void* data, size_t size) {
  return send(socket, data, size, MSG_NOSIGNAL) == size;
}

bool Read(int socket, void* data, size_t size) {
  return recv(socket, data, size, MSG_WAITALL) == size;
}

bool Fault(const std::string& name) {
  const char* fault = std::getenv("DOUBLE_NCCL_FAULT");
  return fault != nullptr && name == fault;
}

std::unique_lock<std::mutex> Enter(ncclComm_t comm) {
  std::unique_lock lock(comm->calling, std::try_to_lock);
  if (!lock) BrokenRule("two threads used one communicator at once");
  if (comm->aborted) BrokenRule("a communicator was used after its abort");
  return lock;
}

bool Exchange(int socket, Header own, std::byte* bytes) {
  Header other{};
  if (!Write(socket, &own, sizeof(own)) || !Read(socket, &other, sizeof(other))) return false;
  if (own.sends == other.sends) BrokenRule("a send must meet a receive");
  if (own.size_bytes != other.size_bytes) BrokenRule("a send and its receive differ in size");
  return own.sends ? Write(socket, bytes, own.size_bytes) : Read(socket, bytes, own.size_bytes);
}

void RunKernel(ncclComm_t comm, Header own, std::byte* bytes) {
  static std::atomic<int> transfers = 0;
  const std::string now = ":" + std::to_string(++transfers);
  if (Fault("crash" + now)) raise(SIGKILL);
  if (Fault("damage" + now) && own.sends) bytes[0] = ~bytes[0];
  if (!Fault("hang" + now)) {
    if (!Fault("error" + now) && Exchange(comm->socket, own, bytes)) {
      if (Fault("damage" + now) && !own.sends) bytes[0] = ~bytes[0];
      return;
    }
    comm->error = ncclRemoteError;
  }
  comm->aborted.wait(false);
}

ncclResult_t Transfer(const void* buffer, Header own, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  const auto lock = Enter(comm);
  std::byte* const bytes = Backing(reinterpret_cast<CUdeviceptr>(buffer), own.size_bytes);
  if (bytes == nullptr) BrokenRule("a transfer's buffer is not device memory");
  if (type != ncclUint8 || peer != 1 - comm->rank) return ncclInvalidArgument;
  if (char hello = 0; !std::exchange(comm->connected, true)) {
    if (!Write(comm->socket, &hello, 1) || !Read(comm->socket, &hello, 1)) return ncclRemoteError;
  }
  const CUresult result = LaunchKernel(stream, [=] { RunKernel(comm, own, bytes); });
  return result == CUDA_SUCCESS ? ncclSuccess : ncclUnhandledCudaError;
}

}  // namespace
}  // namespace ptc::gpu_double

using namespace ptc::gpu_double;

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote process exited" : "the double refuses";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  Meeting meeting{{.sun_family = AF_UNIX}, getpid(), socket(AF_UNIX, SOCK_STREAM, 0)};
  std::snprintf(meeting.address.sun_path + 1, sizeof(meeting.address.sun_path) - 1,
                "nccl-double-%d-%u", meeting.host, std::random_device()());
  std::memcpy(id, &meeting, sizeof(meeting));
  const auto* address = reinterpret_cast<const sockaddr*>(&meeting.address);
  if (bind(meeting.listener, address, sizeof(sockaddr_un)) != 0) return ncclSystemError;
  return listen(meeting.listener, 1) == 0 ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank) {
  if (Fault("refuse")) return ncclSystemError;
  if (ranks != 2 || rank < 0 || rank > 1) return ncclInvalidArgument;
  if (size_t free = 0, total = 0; cuMemGetInfo(&free, &total)) return ncclUnhandledCudaError;
  Meeting meeting{};
  std::memcpy(&meeting, &id, sizeof(meeting));
  int peer = -1;
  if (meeting.host == getpid()) {
    peer = accept(meeting.listener, nullptr, nullptr);
    close(meeting.listener);
  } else {
    peer = socket(AF_UNIX, SOCK_STREAM, 0);
    const auto* address = reinterpret_cast<const sockaddr*>(&meeting.address);
    if (connect(peer, address, sizeof(sockaddr_un)) != 0) return ncclRemoteError;
  }
  int other = 0;
  if (!Write(peer, &rank, sizeof(rank)) || !Read(peer, &other, sizeof(other))) {
    return ncclRemoteError;
  }
  if (other == rank) BrokenRule("two processes took one rank");
  *comm = new ncclComm{.socket = peer, .rank = rank};
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  const auto lock = Enter(comm);
  *error = comm->error;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const auto lock = Enter(comm);
  comm->aborted = true;
  comm->aborted.notify_all();
  shutdown(comm->socket, SHUT_RDWR);
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* buffer, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return Transfer(buffer, {count, /*sends=*/1}, type, peer, comm, stream);
}

ncclResult_t ncclRecv(void* buffer, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return Transfer(buffer, {count, /*sends=*/0}, type, peer, comm, stream);
}
// NOLINTEND(readability-identifier-naming)
