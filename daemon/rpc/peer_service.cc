#include "absl/time/clock.h"
#include "daemon/coordinator/committer.h"
#include "daemon/node/monitor.h"
#include "daemon/record/queries.h"
#include "daemon/rpc/services.h"
#include "daemon/snapshot/inventory.h"
#include "daemon/snapshot/probes.h"
#include "daemon/store/arena.h"
#include "daemon/transport/speed_check.h"
#include "ptc/status.h"
#include "ptc/v1/peer.grpc.pb.h"

namespace ptc {
namespace {

using Fresh = std::function<bool(const v1::JobRecord&)>;

bool AnyRecord(const v1::JobRecord& /*job*/) { return true; }

Fresh KnowsOperation(int64_t number) {
  return [number](const v1::JobRecord& job) { return job.last_operation() >= number; };
}

// Of a request that serves a rescale or a pin.
template <typename Request>
Fresh KnowsPurpose(const Request& request) {
  return [&request](const v1::JobRecord& job) {
    return job.last_operation() >= request.operation() &&
           (request.pin().empty() || HasPin(job, request.pin()));
  };
}

// What the arena could give the job if it kept nothing else of it.
int64_t RoomBytes(const JobTable& jobs, const std::string& uid) {
  const Arena& arena = jobs.node().arena;
  int64_t room_bytes = arena.capacity_bytes();
  for (const std::shared_ptr<LocalJob>& other : jobs.All()) {
    if (other->view().record()->uid() == uid) continue;
    room_bytes -= other->store().SizeBytes([](SnapshotId) { return true; });
  }
  return std::min(room_bytes, arena.quota_bytes(uid));
}

class PeerService : public v1::Peer::Service {
 public:
  PeerService(const Gatekeeper& gate, JobTable& jobs) : gate_(gate), jobs_(jobs) {}

  grpc::Status Report(grpc::ServerContext* context, const v1::ReportRequest* request,
                      v1::ReportReply* reply) override {
    const auto fresh = [&](const v1::JobRecord& job) {
      return job.generation().number() >= request->generation();
    };
    return gate_.Answer(*context, *reply, [&]() -> absl::StatusOr<v1::ReportReply> {
      PTC_ASSIGN_OR_RETURN(const std::shared_ptr<LocalJob> job, jobs_.Find(request->job(), fresh));
      return committers_.For(job).Report(*request);
    });
  }

  grpc::Status Digest(grpc::ServerContext* context, const v1::DigestRequest* request,
                      v1::DigestReply* reply) override {
    return ForJob(*context, request->snapshot().job(), AnyRecord, *reply,
                  [&](LocalJob& job) { return ServeDigests(job.store(), *request); });
  }

  grpc::Status Inventory(grpc::ServerContext* context, const v1::InventoryRequest* request,
                         v1::InventoryReply* reply) override {
    return ForJob(*context, request->snapshot().job(), KnowsPurpose(*request), *reply,
                  [&](LocalJob& job) {
                    v1::InventoryReply inventory =
                        ServeInventory(job.store(), job.verifier(), *job.view().record(), *request);
                    inventory.set_room_bytes(RoomBytes(jobs_, request->snapshot().job().uid()));
                    return inventory;
                  });
  }

  grpc::Status Conditions(grpc::ServerContext* context, const v1::ConditionsRequest* /*request*/,
                          v1::ConditionsReply* reply) override {
    return gate_.Answer(*context, *reply, [&] { return jobs_.node().monitor->Serve(); });
  }

  grpc::Status Prepare(grpc::ServerContext* context, const v1::PrepareRequest* request,
                       v1::PrepareReply* reply) override {
    return ForJob(*context, request->job(), KnowsOperation(request->operation()), *reply,
                  [&](LocalJob& job) { return job.Prepare(*request); });
  }

  grpc::Status Workers(grpc::ServerContext* context, const v1::WorkersRequest* request,
                       v1::WorkersReply* reply) override {
    return ForJob(*context, request->job(), KnowsOperation(request->operation()), *reply,
                  [&](LocalJob& job) { return job.Workers(*request); });
  }

  grpc::Status Prefetch(grpc::ServerContext* context, const v1::PrefetchRequest* request,
                        v1::PrefetchReply* reply) override {
    return ForJob(
        *context, request->snapshot().job(), KnowsPurpose(*request), *reply, [&](LocalJob& job) {
          return (request->pin().empty() ? job.receiver() : job.copier()).Prefetch(*request);
        });
  }

  grpc::Status TestSource(grpc::ServerContext* context, const v1::TestSourceRequest* request,
                          v1::TestSourceReply* reply) override {
    return ForJob(*context, request->chunk().snapshot().job(), AnyRecord, *reply,
                  [&](LocalJob&) { return CheckSpeed(jobs_.node().transport, *request); });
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
  Committers committers_{jobs_.node()};
};

}  // namespace

std::unique_ptr<grpc::Service> MakePeerService(const Gatekeeper& gate, JobTable& jobs) {
  return std::make_unique<PeerService>(gate, jobs);
}

}  // namespace ptc
