// The gRPC services. Their arguments outlive them.
#pragma once

#include <memory>

#include "daemon/checkpoint/checkpoints.h"
#include "daemon/dataset/datasets.h"
#include "daemon/inspection/doctor.h"
#include "daemon/node/job_table.h"
#include "daemon/rpc/gatekeeper.h"
#include "grpcpp/impl/service_type.h"

namespace ptc {

std::unique_ptr<grpc::Service> MakeSchedulerService(const Gatekeeper& gate, JobTable& jobs,
                                                    Datasets& datasets, Checkpoints& checkpoints);
std::unique_ptr<grpc::Service> MakePeerService(const Gatekeeper& gate, JobTable& jobs);
std::unique_ptr<grpc::Service> MakeChunkService(const Gatekeeper& gate, JobTable& jobs);
std::unique_ptr<grpc::Service> MakeInspectionService(const Gatekeeper& gate, JobTable& jobs,
                                                     const Setup& setup);
// Null unless the node's transport is NCCL.
std::unique_ptr<grpc::Service> MakeNcclPeerService(const Gatekeeper& gate, JobTable& jobs);
std::unique_ptr<grpc::Service> MakeDatasetPeerService(const Gatekeeper& gate, Datasets& datasets);
std::unique_ptr<grpc::Service> MakeCheckpointService(const Gatekeeper& gate,
                                                     Checkpoints& checkpoints);
std::unique_ptr<grpc::Service> MakeCheckpointPeerService(const Gatekeeper& gate,
                                                         Checkpoints& checkpoints);

}  // namespace ptc
