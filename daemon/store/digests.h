#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "daemon/store/block.h"
#include "daemon/store/contents.h"

namespace ptc {

// The Checksum of each of these pieces of a block. Large ones are shared among threads.
std::vector<uint64_t> DigestPieces(const Block& block, const Contents& contents,
                                   absl::Span<const int> pieces);

}  // namespace ptc
