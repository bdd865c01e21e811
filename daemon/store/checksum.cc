#include "daemon/store/checksum.h"

#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>
#if defined(__x86_64__)
#include <xxh_x86dispatch.h>
#endif

#include <vector>

#include "absl/strings/str_format.h"

namespace ptc {

uint64_t Checksum(const void* data, size_t size_bytes) { return XXH3_64bits(data, size_bytes); }

uint64_t Checksum(const std::byte* buffer, const View& view, int element_bytes) {
  const Copy whole = MakeCopy(view, PackedView(view.box, element_bytes), view.box, element_bytes);
  if (whole.run_bytes == Volume(view.box) * element_bytes) {
    return Checksum(buffer + whole.source_offset_bytes, whole.run_bytes);
  }
  constexpr int64_t kScratchBytes = 256 << 10;
  std::vector<std::byte> scratch(kScratchBytes);
  XXH3_state_t state;
  XXH3_INITSTATE(&state);
  XXH3_64bits_reset(&state);
  for (const Box& slice : Slice(view.box, kScratchBytes / element_bytes)) {
    RunCopy(MakeCopy(view, PackedView(slice, element_bytes), slice, element_bytes), buffer,
            scratch.data());
    XXH3_64bits_update(&state, scratch.data(), Volume(slice) * element_bytes);
  }
  return XXH3_64bits_digest(&state);
}

std::string ContentHash(absl::string_view content) {
  const XXH128_hash_t hash = XXH3_128bits(content.data(), content.size());
  return absl::StrFormat("%016x%016x", hash.high64, hash.low64);
}

}  // namespace ptc
