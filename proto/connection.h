#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "google/protobuf/message_lite.h"
#include "proto/unique_fd.h"
#include "ptc/instant.h"

namespace ptc {

// What a worker sends first. It tells workers from gRPC callers on the same socket.
inline constexpr std::string_view kWorkerGreeting = "PTCW";
inline constexpr int kWorkerProtocolVersion = 1;
inline constexpr uint32_t kMaxFrameBytes = 256 << 20;

// One end of a worker's Unix socket, speaking the frames of worker.proto. After an error the
// connection is unusable. Only Shutdown may be called while another call is in progress.
class Connection {
 public:
  // Connects to the daemon at `path`, and greets it.
  static absl::StatusOr<Connection> Dial(const std::string& path);

  // Takes a socket whose greeting has been read.
  explicit Connection(UniqueFd socket) : socket_(std::move(socket)) {}

  // Both fail with Unavailable if the other end has gone, and DeadlineExceeded at `deadline`.
  absl::Status Send(const google::protobuf::MessageLite& message, absl::Span<const UniqueFd> fds,
                    Instant deadline);
  // Returns the descriptors that came with the message.
  absl::StatusOr<std::vector<UniqueFd>> Receive(google::protobuf::MessageLite& message,
                                                Instant deadline);

  // Whether either end has closed the connection. Does not block.
  bool Closed() const;
  // Makes calls fail, those in progress too.
  void Shutdown();

 private:
  absl::Status Await(int16_t events, Instant deadline) const;
  // `fd` is sent or received beside the bytes, unless it is null.
  absl::Status Write(std::string_view bytes, const UniqueFd* fd, Instant deadline);
  absl::Status Read(absl::Span<char> bytes, UniqueFd* fd, Instant deadline);

  UniqueFd socket_;
};

}  // namespace ptc
