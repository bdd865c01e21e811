#include "daemon/rpc/grpc_server.h"

#include <vector>

#include "daemon/rpc/services.h"
#include "daemon/transport/peer_client.h"
#include "grpc/support/log.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "grpcpp/server_posix.h"
#include "spdlog/spdlog.h"

namespace ptc {

struct GrpcServer::State {
  Gatekeeper gate;
  std::vector<std::unique_ptr<grpc::Service>> services;
  std::unique_ptr<grpc::Server> server;
  int port = 0;
};

GrpcServer::GrpcServer(std::unique_ptr<State> state) : state_(std::move(state)) {}

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Start(const std::string& listen,
                                                              const std::string& token,
                                                              JobTable& jobs, Datasets& datasets,
                                                              Checkpoints& checkpoints) {
  // What matters of gRPC's own complaints comes back as a status.
  gpr_set_log_function([](gpr_log_func_args* line) { spdlog::debug("gRPC: {}", line->message); });
  auto state = std::make_unique<State>(Gatekeeper(jobs.node().name, token));
  state->services.push_back(MakeSchedulerService(state->gate, jobs, datasets, checkpoints));
  state->services.push_back(MakePeerService(state->gate, jobs));
  state->services.push_back(MakeDatasetPeerService(state->gate, datasets));
  state->services.push_back(MakeCheckpointService(state->gate, checkpoints));
  state->services.push_back(MakeCheckpointPeerService(state->gate, checkpoints));

  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
  builder.AddListeningPort(listen, grpc::InsecureServerCredentials(), &state->port);
  for (const auto& service : state->services) builder.RegisterService(service.get());
  state->server = builder.BuildAndStart();
  if (state->server == nullptr) {
    return absl::UnavailableError("cannot listen on " + listen +
                                  ": the port is in use, or the address is not this machine's");
  }
  return std::unique_ptr<GrpcServer>(new GrpcServer(std::move(state)));
}

GrpcServer::~GrpcServer() {
  state_->server->Shutdown(std::chrono::system_clock::now() + std::chrono::milliseconds(100));
}

int GrpcServer::port() const { return state_->port; }

void GrpcServer::Adopt(UniqueFd socket) {
  grpc::AddInsecureChannelFromFd(state_->server.get(), socket.Release());
}

}  // namespace ptc
