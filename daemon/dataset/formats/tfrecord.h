// TensorFlow's record files. A sample is a record with its framing; both checksums are verified.
#pragma once

#include <string_view>

#include "daemon/dataset/format.h"

namespace ptc::dataset {

const Format& TfRecordFormat();

bool LooksLikeTfRecord(std::string_view head);

}  // namespace ptc::dataset
