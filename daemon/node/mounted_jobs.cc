#include "daemon/node/mounted_jobs.h"

#include "daemon/access/owner.h"

namespace ptc {

std::vector<std::string> MountedJobs::JobNames() {
  jobs_.RefreshAll().IgnoreError();  // Then the last known will do.
  std::vector<std::string> names;
  for (const auto& job : jobs_.All()) names.push_back(job->view().record()->name());
  return names;
}

std::optional<MountedJob> MountedJobs::FindJob(const std::string& name) {
  const absl::StatusOr<std::shared_ptr<LocalJob>> job = jobs_.Find(name);
  if (!job.ok()) return std::nullopt;
  const JobView::Record record = (*job)->view().record();
  MountedJob mounted{.name = name,
                     .uid = record->uid(),
                     .datasets = {record->datasets().begin(), record->datasets().end()},
                     .owner = OwnerOf(*record)};
  const auto add = [&](const v1::GenerationRecord& generation) {
    mounted.generations.push_back(
        {generation.number(), generation.data_size(), generation.start_step()});
  };
  for (const v1::GenerationRecord& past : record->past_generations()) add(past);
  add(record->generation());
  return mounted;
}

absl::StatusOr<std::string> MountedJobs::ReadSources(const MountedJob& job,
                                                     const v1::Dataset& dataset) {
  return jobs_.node().catalog.GetBlob(job.uid, dataset.sources_hash());
}

}  // namespace ptc
