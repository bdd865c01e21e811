#include "absl/time/clock.h"
#include "daemon/job/inventory.h"
#include "daemon/job/probes.h"
#include "daemon/rpc/services.h"
#include "daemon/transport/grpc_transport.h"
#include "ptc/status.h"
#include "ptc/v1/peer.grpc.pb.h"

namespace ptc {
namespace {

using Fresh = std::function<bool(const v1::JobRecord&)>;

bool AnyRecord(const v1::JobRecord& /*job*/) { return true; }

Fresh KnowsOperation(int64_t number) {
  return [number](const v1::JobRecord& job) { return job.last_operation() >= number; };
}

class PeerService : public v1::Peer::Service {
 public:
  PeerService(const Gatekeeper& gate, JobTable& jobs) : gate_(gate), jobs_(jobs) {}

  grpc::Status Report(grpc::ServerContext* context, const v1::ReportRequest* request,
                      v1::ReportReply* reply) override {
    const auto fresh = [&](const v1::JobRecord& job) {
      return job.generation().number() >= request->generation();
    };
    return ForJob(*context, request->job(), fresh, *reply,
                  [&](LocalJob& job) { return job.committer().Report(*request); });
  }

  grpc::Status Digest(grpc::ServerContext* context, const v1::DigestRequest* request,
                      v1::DigestReply* reply) override {
    return ForJob(*context, request->snapshot().job(), AnyRecord, *reply,
                  [&](LocalJob& job) { return ServeDigests(job.store(), *request); });
  }

  grpc::Status Inventory(grpc::ServerContext* context, const v1::InventoryRequest* request,
                         v1::InventoryReply* reply) override {
    return ForJob(*context, request->snapshot().job(), KnowsOperation(request->operation()), *reply,
                  [&](LocalJob& job) { return ServeInventory(job.store(), *request); });
  }

  grpc::Status Read(grpc::ServerContext* context, const v1::ReadRequest* request,
                    v1::ReadReply* reply) override {
    return ForJob(*context, request->snapshot().job(), AnyRecord, *reply, [&](LocalJob& job) {
      return ServeChunk(job.store(), job.receiver().inbox(), *request);
    });
  }

  grpc::Status Prepare(grpc::ServerContext* context, const v1::PrepareRequest* request,
                       v1::PrepareReply* reply) override {
    return ForJob(*context, request->job(), KnowsOperation(request->operation()), *reply,
                  [&](LocalJob& job) { return job.receiver().Prepare(*request); });
  }

  grpc::Status Workers(grpc::ServerContext* context, const v1::WorkersRequest* request,
                       v1::WorkersReply* reply) override {
    return ForJob(
        *context, request->job(), KnowsOperation(request->operation()), *reply, [&](LocalJob& job) {
          if (request->hold()) job.gate().Hold(request->operation(), absl::Now());
          v1::WorkersReply workers = job.gate().Describe(request->operation(), absl::Now());
          // Second, since a rank submits its last save before it detaches.
          workers.set_reporting(job.sealer().Reporting());
          return workers;
        });
  }

  grpc::Status Prefetch(grpc::ServerContext* context, const v1::PrefetchRequest* request,
                        v1::PrefetchReply* reply) override {
    return ForJob(*context, request->snapshot().job(), KnowsOperation(request->operation()), *reply,
                  [&](LocalJob& job) { return job.receiver().Prefetch(*request); });
  }

 private:
  template <typename Reply, typename Handler>
  grpc::Status ForJob(const grpc::ServerContext& context, const v1::JobRef& ref, const Fresh& fresh,
                      Reply& reply, Handler handler) {
    return gate_.Answer(context, reply, [&]() -> absl::StatusOr<Reply> {
      PTC_ASSIGN_OR_RETURN(const std::shared_ptr<LocalJob> job, jobs_.Find(ref, fresh));
      return handler(*job);
    });
  }

  const Gatekeeper& gate_;
  JobTable& jobs_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakePeerService(const Gatekeeper& gate, JobTable& jobs) {
  return std::make_unique<PeerService>(gate, jobs);
}

}  // namespace ptc
