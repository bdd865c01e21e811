// NumPy's array files. A sample is a row: one index of the first dimension.
#pragma once

#include <string_view>

#include "daemon/dataset/format.h"

namespace ptc::dataset {

const Format& NpyFormat();

bool LooksLikeNpy(std::string_view head);

}  // namespace ptc::dataset
