#include "daemon/inspection/holdings.h"

#include "daemon/node/pin.h"
#include "daemon/record/queries.h"
#include "daemon/snapshot/inventory.h"
#include "ptc/geometry/overlay.h"
#include "ptc/layout/padding.h"
#include "ptc/status.h"
#include "re2/re2.h"

namespace ptc {

absl::StatusOr<v1::TensorsReply> ListTensors(JobTable& jobs, const v1::TensorsRequest& request) {
  const RE2 match(request.match(), RE2::Quiet);
  if (!match.ok()) return absl::InvalidArgumentError("the pattern is malformed: " + match.error());
  PTC_ASSIGN_OR_RETURN(const std::shared_ptr<LocalJob> job, jobs.Refresh(request.job()));
  PTC_ASSIGN_OR_RETURN(const std::unique_ptr<Pin> pin,
                       Pin::Take(jobs.node(), job, std::nullopt, v1::PinRecord::READING));
  const v1::SnapshotRecord& snapshot = pin->snapshot();
  PTC_ASSIGN_OR_RETURN(const auto manifest, job->view().manifest(snapshot));

  v1::TensorsReply reply;
  reply.set_step(snapshot.step());
  // By their index in the manifest.
  std::map<int, v1::TensorsReply::Tensor*> listed;
  for (int index = 0; index < manifest->tensors().size(); ++index) {
    const Tensor& tensor = manifest->tensors()[index];
    if (!RE2::PartialMatch(tensor.name, match)) continue;
    v1::TensorsReply::Tensor& out = *(listed[index] = reply.add_tensors());
    out.set_name(tensor.name);
    out.set_dtype(ToString(tensor.dtype));
    out.mutable_shape()->Assign(tensor.shape.begin(), tensor.shape.end());
    out.set_size_bytes(tensor.SizeBytes());
    if (tensor.owner_rank && !IsPadding(tensor)) out.set_owner_rank(*tensor.owner_rank);
  }

  v1::InventoryRequest question;
  *question.mutable_snapshot() = RefOf(*job->view().record(), snapshot);
  question.set_pin(pin->id());
  const Inventory inventory = jobs.node().inventories.Take(
      {snapshot.holders().begin(), snapshot.holders().end()}, question, *manifest);
  for (const auto& [node, why] : inventory.silent) reply.add_silences(why);
  for (const Holdings& held : inventory.holdings) {
    std::map<int, std::vector<Box>> by_tensor;
    for (const auto& [tensor, box] : held.regions) {
      if (!listed.contains(tensor)) continue;
      std::vector<Box>& boxes = by_tensor[tensor];
      std::ranges::move(Subtract(box, boxes), std::back_inserter(boxes));
    }
    for (auto& [tensor, boxes] : by_tensor) {
      for (const Box& box : Coalesce(std::move(boxes))) {
        v1::TensorsReply::Part& part = *listed[tensor]->add_parts();
        part.set_node(held.node);
        ToProto(box, *part.mutable_bounds());
      }
    }
  }
  return reply;
}

}  // namespace ptc
