#include "daemon/checkpoint/export.h"

#include <filesystem>
#include <list>

#include "absl/strings/str_format.h"
#include "daemon/checkpoint/export_plan.h"
#include "daemon/checkpoint/state_file.h"
#include "daemon/record/queries.h"
#include "ptc/status.h"
#include "re2/re2.h"

namespace ptc::checkpoint {
namespace {

// Users have always put their own beside an export, so it is never replaced.
constexpr char kConfigName[] = "config.json";

absl::StatusOr<std::unique_ptr<SnapshotReader>> OpenSnapshot(const Node& node,
                                                             std::shared_ptr<LocalJob> job,
                                                             const v1::ExportRequest& request) {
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
  return SnapshotReader::Open(node, std::move(job), id, v1::PinRecord::READING);
}

// The files in `folder` that hold `name`, such as model.safetensors, in shards as transformers
// writes them. Their index comes first.
absl::StatusOr<std::vector<std::string>> FindSharded(const Folder& folder,
                                                     const std::string& name) {
  const std::string stem = std::filesystem::path(name).stem();
  const RE2 shard(RE2::QuoteMeta(stem) + R"(-\d+-of-\d+\.safetensors)");
  PTC_ASSIGN_OR_RETURN(std::vector<std::string> found, folder.List());
  std::erase_if(found, [&](const std::string& file) { return !RE2::FullMatch(file, shard); });
  if (std::string index = name + ".index.json"; folder.Has(index)) {
    found.insert(found.begin(), std::move(index));
  }
  return found;
}

// The files of one export. None has its name before all are written.
class Output {
 public:
  Output(const UserFiles& files, const v1::ExportRequest& request, v1::CheckpointSummary& summary)
      : files_(files), request_(request), summary_(summary) {}

  // `path` is FILE or FOLDER/FILE.
  absl::StatusOr<const NewFile*> Create(const std::string& path) {
    PTC_ASSIGN_OR_RETURN(const Folder* folder, FolderOf(path));
    const std::string name = NameOf(path);
    if (!request_.overwrite() && folder->Has(name)) {
      return absl::AlreadyExistsError(folder->PathOf(name) +
                                      " exists; pass --overwrite to replace it");
    }
    PTC_ASSIGN_OR_RETURN(std::unique_ptr<NewFile> file, NewFile::Create(*folder, name));
    summary_.add_files(folder->PathOf(name));
    return created_.emplace_back(std::move(file)).get();
  }

  // As Create. A sharded form of the same weights goes, or readers would take it for the new ones.
  absl::StatusOr<const NewFile*> CreateWeights(const std::string& path) {
    PTC_ASSIGN_OR_RETURN(const Folder* folder, FolderOf(path));
    PTC_ASSIGN_OR_RETURN(const std::vector<std::string> sharded,
                         FindSharded(*folder, NameOf(path)));
    if (sharded.empty()) return Create(path);
    if (!request_.overwrite()) {
      return absl::AlreadyExistsError(
          folder->PathOf(sharded[0]) +
          " exists, and belongs to a sharded model; pass --overwrite to replace that model");
    }
    summary_.add_notes(
        "removed the sharded model that was there: " + folder->PathOf(sharded[0]) +
        (sharded.size() > 1 ? absl::StrCat(" and ", sharded.size() - 1, " more") : ""));
    for (const std::string& name : sharded) replaced_.emplace_back(folder, name);
    return Create(path);
  }

  // Leaves a file that it may not replace as it is, with a note if that differs from `text`.
  absl::Status AddText(const std::string& path, const std::string& text) {
    PTC_ASSIGN_OR_RETURN(const Folder* folder, FolderOf(path));
    if (folder->Has(NameOf(path)) && (!request_.overwrite() || path == kConfigName)) {
      const std::string full = folder->PathOf(NameOf(path));
      if (files_.ReadFile(full, std::ssize(text)).value_or("") != text) {
        summary_.add_notes(full + " is left as it was, and differs from what the job would write");
      }
      return absl::OkStatus();
    }
    PTC_ASSIGN_OR_RETURN(const NewFile* file, Create(path));
    return file->WriteAt(0, text);
  }

  absl::Status Commit() {
    for (const auto& file : created_) PTC_RETURN_IF_ERROR(file->Commit(request_.overwrite()));
    for (const auto& [folder, name] : replaced_) PTC_RETURN_IF_ERROR(folder->RemoveFile(name));
    return absl::OkStatus();
  }

 private:
  static std::string NameOf(const std::string& path) {
    return std::filesystem::path(path).filename();
  }

  absl::StatusOr<const Folder*> FolderOf(const std::string& path) {
    std::filesystem::path dir = request_.dir();
    if (const auto inner = std::filesystem::path(path).parent_path(); !inner.empty()) dir /= inner;
    PTC_ASSIGN_OR_RETURN(Folder folder, files_.MakeFolder(dir));
    return &folders_.emplace_back(std::move(folder));
  }

  const UserFiles& files_;
  const v1::ExportRequest& request_;
  v1::CheckpointSummary& summary_;
  // Before the files, which refer to them.
  std::list<Folder> folders_;
  std::vector<std::unique_ptr<NewFile>> created_;
  std::vector<std::pair<const Folder*, std::string>> replaced_;
};

absl::Status Write(SnapshotReader& snapshot, const StateFile& content, const NewFile& file,
                   const CallContext& call_context, Progress& progress) {
  const size_t extents = (content.size_bytes() + kExtentBytes - 1) / kExtentBytes;
  return ForEachExtent(extents, [&](size_t index, std::byte* buffer) {
    PTC_RETURN_IF_ERROR(call_context.Check("the export"));
    const int64_t offset = index * kExtentBytes;
    const auto bytes = AsChars(buffer, std::min(kExtentBytes, content.size_bytes() - offset));
    PTC_RETURN_IF_ERROR(content.Read(snapshot, offset, bytes));
    PTC_RETURN_IF_ERROR(file.WriteAt(offset, bytes));
    progress.done_bytes += std::ssize(bytes);
    return absl::OkStatus();
  });
}

}  // namespace

absl::StatusOr<v1::CheckpointSummary> Export(JobTable& jobs, const UserFiles& files,
                                             const v1::ExportRequest& request,
                                             const CallContext& call_context, Progress& progress) {
  PTC_ASSIGN_OR_RETURN(const std::shared_ptr<LocalJob> job, jobs.Refresh(request.job()));
  PTC_ASSIGN_OR_RETURN(const Spec spec, job->view().spec(job->view().record()->spec_hash()));
  PTC_ASSIGN_OR_RETURN(const auto snapshot, OpenSnapshot(jobs.node(), job, request));
  PTC_ASSIGN_OR_RETURN(ExportPlan plan, PlanExport(*snapshot, spec, request, call_context));
  v1::CheckpointSummary summary;
  summary.set_step(snapshot->ref().step());
  summary.set_path(std::filesystem::path(request.dir()) / kModelFileName);
  summary.mutable_notes()->Assign(plan.notes.begin(), plan.notes.end());

  std::map<std::string, StateFile> contents;
  for (auto& [path, weights] : plan.weights) {
    for (const Shard& shard : weights.shards) {
      summary.set_tensors(summary.tensors() + 1);
      summary.set_size_bytes(summary.size_bytes() + shard.SizeBytes());
    }
    // The ties are where safetensors' own save_model puts them.
    std::map<std::string, std::string> metadata = weights.ties;
    metadata["job"] = request.job();
    metadata["step"] = absl::StrCat(summary.step());
    PTC_ASSIGN_OR_RETURN(contents[path], StateFile::Of(std::move(weights.shards), metadata));
    PTC_RETURN_IF_ERROR(contents[path].CheckReplicasAgree(*snapshot));
    progress.total_bytes += contents[path].size_bytes();
  }

  Output output(files, request, summary);
  std::map<std::string, const NewFile*> created;
  for (const auto& [path, content] : contents) {
    PTC_ASSIGN_OR_RETURN(created[path], output.CreateWeights(path));
  }
  for (const auto& [path, text] : plan.texts) PTC_RETURN_IF_ERROR(output.AddText(path, text));
  for (const auto& [path, content] : contents) {
    PTC_RETURN_IF_ERROR(Write(*snapshot, content, *created[path], call_context, progress));
  }
  PTC_RETURN_IF_ERROR(output.Commit());
  return summary;
}

}  // namespace ptc::checkpoint
