#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/catalog/rules.h"
#include "etcd/etcd.pb.h"

namespace ptc {

// etcd's calls, each sent to a member that answers. Thread-safe. A call takes a few seconds at
// most, and fails with Unavailable if no member with a leader has answered by then.
class EtcdClient {
 public:
  // One watch. For one thread at a time; it must not outlive its client.
  class Stream {
   public:
    virtual ~Stream() = default;
    // Null at `deadline`, after which the stream is still good. After an error it is not.
    virtual absl::StatusOr<std::optional<etcdserverpb::WatchResponse>> Next(Deadline deadline) = 0;
  };

  // `endpoints` are one or more HOST:PORT. Connects on first use.
  explicit EtcdClient(const std::vector<std::string>& endpoints, const std::string& tls_dir = "");
  ~EtcdClient();

  absl::StatusOr<etcdserverpb::RangeResponse> Range(const etcdserverpb::RangeRequest& request);
  // Is not sent again once a member may have taken it.
  absl::StatusOr<etcdserverpb::TxnResponse> Txn(const etcdserverpb::TxnRequest& request);
  absl::Status Compact(int64_t revision);
  // How much of its database one member uses.
  absl::StatusOr<int64_t> UsedBytes();
  absl::StatusOr<int64_t> GrantLease(int64_t ttl_seconds);
  // Both fail with NotFound if the lease has ended.
  absl::Status RenewLease(int64_t lease);
  absl::Status RevokeLease(int64_t lease);
  // Watches through the member that calls now go to. The stream fails when they leave it.
  std::unique_ptr<Stream> Watch(const etcdserverpb::WatchRequest& request);

 private:
  class Members;
  class MemberStream;

  const std::unique_ptr<Members> members_;
};

}  // namespace ptc
