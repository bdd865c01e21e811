// Lets reads bypass the page cache where files can be mapped all the same.
//
// Caching a first pass costs more than serving it, and holds a second copy of every source file.
// But the kernel maps such files only if the server has asked for that, which Linux offers since
// 6.6 and libfuse 3.14 cannot express. So the flag is added to libfuse's own reply.
#pragma once

#include <sys/uio.h>

#include <atomic>
#include <cstdint>

#include "absl/types/span.h"

namespace ptc::fuse {

// kUse is what a kernel without the offer gets in any case.
enum class PageCache { kBypass, kUse };

// Sees the messages of one session. Thread-safe.
class DirectIo {
 public:
  explicit DirectIo(PageCache page_cache) : wanted_(page_cache == PageCache::kBypass) {}

  void NoteRequest(absl::Span<const char> request);
  void AmendReply(absl::Span<iovec> reply);

  // Settled before the first file is opened.
  bool enabled() const { return enabled_; }

 private:
  const bool wanted_;
  // The id of the kernel's first request, if it makes the offer.
  std::atomic<uint64_t> offer_ = 0;
  std::atomic<bool> enabled_ = false;
};

}  // namespace ptc::fuse
