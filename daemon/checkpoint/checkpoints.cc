#include "daemon/checkpoint/checkpoints.h"

#include "daemon/job/administration.h"

namespace ptc {
namespace {

absl::Status NotYet() { return absl::UnimplementedError("this ptcd has no checkpoint files yet"); }

}  // namespace

struct Checkpoints::State {
  JobTable& jobs;
  dataset::DataRoots roots;
};

Checkpoints::Checkpoints(Node&, JobTable& jobs, dataset::DataRoots roots)
    : state_(new State{jobs, std::move(roots)}) {}
Checkpoints::~Checkpoints() = default;
void Checkpoints::StartPersisting() {}
void Checkpoints::Shutdown() {}
JobFolders Checkpoints::JobFolders() { return {}; }

absl::StatusOr<v1::Job> Checkpoints::CreateJob(const v1::CreateJobRequest& request,
                                               const Patience&) {
  if (!request.from_dir().empty()) return NotYet();
  return ptc::CreateJob(state_->jobs, request);
}

absl::StatusOr<v1::CheckpointSummary> Checkpoints::Import(const v1::ImportRequest&, const Patience&,
                                                          const Progress&) {
  return NotYet();
}
absl::StatusOr<v1::CheckpointSummary> Checkpoints::Export(const v1::ExportRequest&, const Patience&,
                                                          const Progress&) {
  return NotYet();
}
absl::StatusOr<v1::TaskProgress> Checkpoints::Fill(const v1::FillRequest&, const Patience&,
                                                   const Progress&) {
  return NotYet();
}
absl::StatusOr<v1::TaskProgress> Checkpoints::WritePart(const v1::WritePartRequest&,
                                                        const Patience&, const Progress&) {
  return NotYet();
}
absl::StatusOr<v1::ReadFileReply> Checkpoints::ReadFile(const v1::ReadFileRequest&) {
  return NotYet();
}

}  // namespace ptc
