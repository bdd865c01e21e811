// The paths that a user listed for a dataset. Every commit rewrites the job's record, and a shell
// may have expanded a pattern to thousands of paths, so a long list is kept in the dataset's
// sources, which are written once. The record then has none.
#pragma once

#include <string>

#include "ptc/v1/dataset.pb.h"

namespace ptc::dataset {

// Moves the paths, if they are long, from `dataset` into its serialised `sources`.
void MoveLongPaths(v1::Dataset& dataset, std::string& sources);

}  // namespace ptc::dataset
