#include "daemon/coordinator/peer_handler.h"
#include "daemon/rpc/services.h"
#include "daemon/transport/grpc_transport.h"
#include "grpcpp/impl/codegen/proto_utils.h"
#include "grpcpp/server_context.h"
#include "grpcpp/support/method_handler.h"
#include "ptc/status.h"

namespace ptc {
namespace {

// Registers its method as generated code does, which cannot give a blocking handler a raw reply.
class ChunkService : public grpc::Service {
 public:
  ChunkService(const Gatekeeper& gate, JobTable& jobs) : gate_(gate), jobs_(jobs) {
    using Handler =
        grpc::internal::RpcMethodHandler<ChunkService, v1::ReadRequest, grpc::ByteBuffer>;
    AddMethod(new grpc::internal::RpcServiceMethod(
        rpc::kReadChunk.path, grpc::internal::RpcMethod::NORMAL_RPC,
        new Handler(std::mem_fn(&ChunkService::Read), this)));
  }

 private:
  grpc::Status Read(grpc::ServerContext* context, const v1::ReadRequest* request,
                    grpc::ByteBuffer* reply) {
    return gate_.Run(*context, [&]() -> absl::Status {
      PTC_ASSIGN_OR_RETURN(const auto job, FindJobOfChunk(jobs_, *request));
      return ServeChunk(job->store(), job->receiver().inbox(), *request, *reply);
    });
  }

  const Gatekeeper& gate_;
  JobTable& jobs_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeChunkService(const Gatekeeper& gate, JobTable& jobs) {
  return std::make_unique<ChunkService>(gate, jobs);
}

}  // namespace ptc
