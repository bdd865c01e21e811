// The folders of the mount that follow the catalog: the root, and JOB/data.
#pragma once

#include <functional>
#include <memory>

#include "daemon/dataset/datasets.h"
#include "fuse/tree.h"

namespace ptc::dataset {

// A folder for each job, holding `folders`. `jobs` outlives the result.
fuse::DirectoryPtr JobsTree(JobDirectory& jobs, JobFolders folders);

using MakeGeneration = std::function<absl::StatusOr<fuse::DirectoryPtr>(
    const MountedJob&, const v1::Dataset&, const MountedJob::Generation&)>;

// A folder for each of the job's datasets, holding its generations and the link `current`.
fuse::DirectoryPtr DataTree(JobDirectory& jobs, const MountedJob& job, MakeGeneration make);

}  // namespace ptc::dataset
