#include "client/ptcctl/checkpoint_client.h"

namespace ptc::ctl {

absl::StatusOr<v1::CheckpointSummary> Call(const DaemonAddress&, const v1::ImportRequest&) {
  return absl::UnimplementedError("this ptcctl cannot import yet");
}

absl::StatusOr<v1::CheckpointSummary> Call(const DaemonAddress&, const v1::ExportRequest&) {
  return absl::UnimplementedError("this ptcctl cannot export yet");
}

}  // namespace ptc::ctl
