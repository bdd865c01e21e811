// Any format, through a text file that lists each sample's bytes as a line "BEGIN END".
//
// FILE.offsets holds only such lines, for FILE. Any other name is an index as Tenplex writes it:
// the number of files, and then for each a line "PATH COUNT" and COUNT ranges. A relative path
// starts from the index's folder. A part is its samples joined as they are.
#pragma once

#include <string_view>

#include "daemon/dataset/format.h"

namespace ptc::dataset {

const Format& OffsetIndexFormat();

// Whether it begins as an index of Tenplex may, whatever its paths are.
bool LooksLikeOffsetIndex(std::string_view head);

}  // namespace ptc::dataset
