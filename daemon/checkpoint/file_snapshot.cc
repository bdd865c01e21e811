#include "daemon/checkpoint/file_snapshot.h"

#include <map>

#include "daemon/base/checksum.h"
#include "daemon/checkpoint/peer_tasks.h"
#include "daemon/record/queries.h"
#include "daemon/snapshot/inventory.h"
#include "ptc/geometry/overlay.h"
#include "ptc/status.h"

namespace ptc::checkpoint {
namespace {

// By node and tensor.
using Shares = std::map<std::string, std::map<int, std::vector<Box>>>;

// To the planner the files are a node that holds everything, and is about to leave.
absl::StatusOr<Shares> Deal(const Manifest& manifest, const Spec& spec, const Target& target) {
  Holdings files{.node = "(files)"};
  for (int tensor = 0; tensor < manifest.tensors().size(); ++tensor) {
    files.regions.push_back({tensor, WholeBox(manifest.tensors()[tensor].shape)});
  }
  PTC_ASSIGN_OR_RETURN(const Plan plan, PlanRescale(spec, manifest, {files}, target));
  Shares shares;
  for (const Transfer& transfer : plan.transfers) {
    shares[plan.nodes[transfer.receiver].name][transfer.region.tensor].push_back(
        transfer.region.box);
  }
  for (auto& [node, tensors] : shares) {
    for (auto& [tensor, boxes] : tensors) boxes = Coalesce(std::move(boxes));
  }
  return shares;
}

v1::FillRequest RequestFor(const FileSnapshot& source, const std::map<int, std::vector<Box>>& share,
                           Progress& progress) {
  v1::FillRequest request;
  request.mutable_files()->Add(source.files.begin(), source.files.end());
  for (const auto& [tensor, boxes] : share) {
    for (const Box& box : boxes) {
      const TensorBox wanted = BoxOf(source.manifest, {tensor, box});
      ToProto(wanted, *request.add_boxes());
      progress.total_bytes += wanted.SizeBytes();
    }
  }
  for (const FileSnapshot::Extent& extent : source.extents) {
    const auto boxes = share.find(extent.region.tensor);
    const auto meets = [&](const Box& box) {
      return Intersect(box, extent.region.box).has_value();
    };
    if (boxes == share.end() || std::ranges::none_of(boxes->second, meets)) continue;
    v1::FillRequest::Extent& out = *request.add_extents();
    ToProto(BoxOf(source.manifest, extent.region), *out.mutable_box());
    out.set_file(extent.file);
    out.set_offset_bytes(extent.offset_bytes);
    if (extent.checksum) out.set_checksum(*extent.checksum);
  }
  return request;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Pin>> LoadFromFiles(const Node& node,
                                                   const std::shared_ptr<LocalJob>& job,
                                                   const FileSnapshot& source, const Spec& spec,
                                                   Target target, const CallContext& call_context,
                                                   Progress& progress) {
  target.placement = Placement::kFixed;
  PTC_ASSIGN_OR_RETURN(const Shares shares, Deal(source.manifest, spec, target));

  const std::string manifest = source.manifest.Serialize();
  v1::SnapshotRecord snapshot = source.record;
  snapshot.set_manifest_hash(ContentHash(manifest));
  snapshot.set_copies(1);
  for (const std::string& holder : NodesOf(target.devices)) snapshot.add_holders(holder);
  PTC_ASSIGN_OR_RETURN(std::unique_ptr<Pin> pin, Pin::Reserve(node, job, snapshot));
  const JobView::Record record = job->view().record();
  PTC_RETURN_IF_ERROR(node.catalog.PutBlob(record->uid(), manifest).status());

  std::map<std::string, v1::FillRequest> tasks;
  for (const auto& [holder, share] : shares) {
    v1::FillRequest& request = tasks[holder] = RequestFor(source, share, progress);
    *request.mutable_snapshot() = RefOf(*record, pin->snapshot());
    request.set_origin(node.name);
  }
  const CallContext while_job_lasts{
      call_context.deadline, [&] { return job->view().deleted() || call_context.abandoned(); }};
  PTC_RETURN_IF_ERROR(RunTasks(node, tasks, while_job_lasts, progress).status());
  return pin;
}

}  // namespace ptc::checkpoint
