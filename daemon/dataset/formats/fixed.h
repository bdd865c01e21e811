// Records of Sources.record_bytes each, with nothing before or between them.
#pragma once

#include "daemon/dataset/format.h"

namespace ptc::dataset {

const Format& FixedFormat();

}  // namespace ptc::dataset
