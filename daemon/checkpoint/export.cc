#include "daemon/checkpoint/export.h"

#include <set>

#include "absl/strings/str_format.h"
#include "daemon/checkpoint/state_file.h"
#include "daemon/job/transitions.h"
#include "ptc/status.h"

namespace ptc::checkpoint {
namespace {

constexpr char kFileName[] = "model.safetensors";

absl::StatusOr<std::unique_ptr<SnapshotReader>> OpenSnapshot(JobTable& jobs,
                                                             const v1::ExportRequest& request) {
  PTC_ASSIGN_OR_RETURN(std::shared_ptr<LocalJob> job, jobs.Refresh(request.job()));
  std::optional<SnapshotId> id;
  if (request.has_step()) {
    const JobView::Record record = job->view().record();
    const v1::SnapshotRecord* snapshot = FindSnapshot(*record, request.step());
    for (const v1::PinRecord& pin : record->pins()) {
      const bool has_committed = pin.snapshot().generation() <= record->generation().number();
      if (snapshot == nullptr && has_committed && pin.snapshot().step() == request.step()) {
        snapshot = &pin.snapshot();
      }
    }
    if (snapshot == nullptr) return NoSuchSnapshot(*record, request.step());
    id = IdOf(*snapshot);
  }
  return SnapshotReader::Open(jobs.node(), std::move(job), id, v1::PinRecord::READING);
}

// The tensors under `prefix`, without it.
absl::StatusOr<std::vector<Shard>> Select(const Manifest& manifest, const std::string& prefix) {
  PTC_ASSIGN_OR_RETURN(std::vector<Shard> shards, WholeTensors(manifest));
  if (shards.empty()) return absl::NotFoundError("the snapshot has no tensor to export");
  const std::string example = shards[0].name;
  std::erase_if(shards, [&](const Shard& shard) { return !shard.name.starts_with(prefix); });
  if (shards.empty()) {
    return absl::NotFoundError(absl::StrFormat(
        "no tensor's name begins with '%s'; the snapshot has names like '%s'", prefix, example));
  }
  for (Shard& shard : shards) {
    if (shard.name == prefix) {
      return absl::InvalidArgumentError("the prefix would leave nothing of '" + prefix + "'");
    }
    shard.name.erase(0, prefix.size());
  }
  return shards;
}

std::optional<std::string> NoteLeftOut(const Manifest& manifest, const std::string& prefix) {
  std::set<std::string> names;
  for (const Tensor& tensor : manifest.tensors()) {
    if ((tensor.opaque || tensor.owner_rank) && tensor.name.starts_with(prefix)) {
      names.insert(tensor.name);
    }
  }
  if (names.empty()) return std::nullopt;
  return absl::StrFormat("per-rank and serialised values are left out: '%s'%s", *names.begin(),
                         names.size() > 1 ? absl::StrFormat(" and %d more", names.size() - 1) : "");
}

}  // namespace

absl::StatusOr<v1::CheckpointSummary> Export(JobTable& jobs, const UserFiles& files,
                                             const v1::ExportRequest& request,
                                             const Patience& patience, Progress& progress) {
  PTC_ASSIGN_OR_RETURN(const std::unique_ptr<SnapshotReader> snapshot, OpenSnapshot(jobs, request));
  PTC_ASSIGN_OR_RETURN(std::vector<Shard> shards, Select(snapshot->manifest(), request.prefix()));
  v1::CheckpointSummary summary;
  summary.set_step(snapshot->ref().step());
  summary.set_tensors(std::ssize(shards));
  for (const Shard& shard : shards)
    summary.set_size_bytes(summary.size_bytes() + shard.SizeBytes());
  if (auto note = NoteLeftOut(snapshot->manifest(), request.prefix())) summary.add_notes(*note);

  PTC_ASSIGN_OR_RETURN(const StateFile content,
                       StateFile::Of(std::move(shards), {{"job", request.job()},
                                                         {"step", absl::StrCat(summary.step())}}));
  PTC_RETURN_IF_ERROR(content.CheckReplicasAgree(*snapshot));
  PTC_ASSIGN_OR_RETURN(const Folder folder, files.MakeFolder(request.dir()));
  summary.set_path(folder.PathOf(kFileName));
  if (!request.overwrite() && folder.Has(kFileName)) {
    return absl::AlreadyExistsError(summary.path() + " exists; pass --overwrite to replace it");
  }

  PTC_ASSIGN_OR_RETURN(const std::unique_ptr<NewFile> file, NewFile::Create(folder, kFileName));
  progress.total_bytes = content.size_bytes();
  const size_t extents = (content.size_bytes() + kExtentBytes - 1) / kExtentBytes;
  PTC_RETURN_IF_ERROR(ForEachExtent(extents, [&](size_t index, std::byte* buffer) {
    PTC_RETURN_IF_ERROR(patience.Check("the export"));
    const int64_t offset = index * kExtentBytes;
    const auto bytes = AsChars(buffer, std::min(kExtentBytes, content.size_bytes() - offset));
    PTC_RETURN_IF_ERROR(content.Read(*snapshot, offset, bytes));
    PTC_RETURN_IF_ERROR(file->WriteAt(offset, bytes));
    progress.done_bytes += std::ssize(bytes);
    return absl::OkStatus();
  }));
  PTC_RETURN_IF_ERROR(file->Commit(request.overwrite()));
  return summary;
}

}  // namespace ptc::checkpoint
