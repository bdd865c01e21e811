#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "ptc/v1/peer.pb.h"

namespace grpc {
class Channel;
class ClientContext;
class Status;
}  // namespace grpc

namespace ptc {

// The metadata of a call: "Bearer TOKEN", and the node that the caller means to reach.
inline constexpr char kTokenHeader[] = "authorization";
inline constexpr char kNodeHeader[] = "ptc-node";
inline constexpr int kMaxMessageBytes = 256 << 20;

// Calls the Peer service of nodes, this one included. Every call has a deadline of some seconds;
// one that may succeed if repeated fails with Unavailable. Errors name the node. Thread-safe.
class PeerClient {
 public:
  using Resolver = std::function<absl::StatusOr<std::string>(const std::string& node)>;

  // With a `tls_dir`, as in proto/tls.h, the token is empty.
  PeerClient(Resolver address_of, std::string token, const std::string& tls_dir = "");
  ~PeerClient();

  // Fails the calls in progress and all later ones, with Cancelled.
  void Shutdown();

  absl::StatusOr<v1::ReportReply> Call(const std::string& node, const v1::ReportRequest& request);
  absl::StatusOr<v1::DigestReply> Call(const std::string& node, const v1::DigestRequest& request);
  absl::StatusOr<v1::InventoryReply> Call(const std::string& node,
                                          const v1::InventoryRequest& request);
  absl::StatusOr<v1::PrepareReply> Call(const std::string& node, const v1::PrepareRequest& request);
  absl::StatusOr<v1::WorkersReply> Call(const std::string& node, const v1::WorkersRequest& request);
  absl::StatusOr<v1::PrefetchReply> Call(const std::string& node,
                                         const v1::PrefetchRequest& request);

  // Calls `method`, such as "/ptc.v1.Chunks/Read", and has `parse` read the reply. While that is
  // overdue it checks that the node answers at all, and fails with DeadlineExceeded if it does not.
  // So a slow link gets its time, but a frozen node does not.
  using Parser = absl::FunctionRef<bool(google::protobuf::io::CodedInputStream&)>;
  absl::Status CallWatched(const std::string& node, const std::string& method,
                           const google::protobuf::MessageLite& request, Parser parse);
  // The same within `time`. While the reply is overdue it also asks `abandoned`, if that is set,
  // and fails once that is true.
  absl::Status CallWatched(const std::string& node, const std::string& method,
                           const google::protobuf::MessageLite& request, Parser parse,
                           absl::Duration time, const std::function<bool()>& abandoned);

  // Has `call` make one call of any service, which may be a stream, within `time`.
  using Caller =
      absl::FunctionRef<grpc::Status(const std::shared_ptr<grpc::Channel>&, grpc::ClientContext&)>;
  absl::Status Invoke(const std::string& node, absl::Duration time, Caller call);

 private:
  class Channels;
  std::unique_ptr<Channels> channels_;
};

}  // namespace ptc
