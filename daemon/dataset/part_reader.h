#pragma once

#include <memory>

#include "daemon/dataset/read_ahead.h"
#include "fuse/tree.h"

namespace ptc::dataset {

// Reads a part from this node's files, and ahead of a reader who goes through it in order. Once a
// file is found missing, it reads ahead from other nodes too. `read_ahead` outlives the result.
std::unique_ptr<fuse::Reader> MakePartReader(OpenPart part, ReadAhead& read_ahead);

}  // namespace ptc::dataset
