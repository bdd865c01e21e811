// Formats with one sample a line, in UTF-8. LF, CRLF and CR end a line. Byte-order marks and
// blank lines are left out, and in a part each line ends with LF.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "daemon/dataset/format.h"

namespace ptc::dataset {

const Format& TextFormat();
const Format& JsonlFormat();

using LineVisitor = absl::FunctionRef<absl::Status(int64_t offset, std::string_view line)>;

// Visits the lines that begin in `piece` and are not blank, without their ends.
absl::Status ForEachLine(const Input& input, ByteRange piece, LineVisitor visit);

// The same lines of a text in memory.
std::vector<std::string_view> SplitLines(std::string_view text);

// Whether the first bytes of a file are lines of JSON objects.
bool LooksLikeJsonl(std::string_view head);

}  // namespace ptc::dataset
