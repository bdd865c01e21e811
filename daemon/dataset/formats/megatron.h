// Megatron's indexed datasets: tokens in a .bin file, and their sequences in an .idx file.
//
// A sample is a sequence. With Sources.sequence_length it is instead a window of that many tokens
// and one more, which is the next window's first; windows cross sequences, but not files. In a
// part, each sample is one sequence and one document.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "daemon/dataset/format.h"

namespace ptc::dataset {

// Describes a pair, given its .idx file.
const Format& MegatronFormat();

// The .idx file of the pair that `path` belongs to, if there is one.
std::optional<InputPtr> FindMegatronIndex(const std::string& path, OpenPath open);

bool LooksLikeMegatronIndex(std::string_view head);

}  // namespace ptc::dataset
