// Lets reads bypass the page cache where files can be mapped all the same.
//
// Caching a first pass costs more than serving it, and holds a second copy of every source file.
// But the kernel maps such files only if the server has asked for that, which Linux offers since
// 6.6. libfuse can ask since 3.17. From 3.13 on, the flag is added to libfuse's own reply instead.
// With a still older one, reads go through the page cache.
#pragma once

#include <fuse_lowlevel.h>
#include <sys/uio.h>

#include <atomic>
#include <cstdint>

#include "absl/types/span.h"
#include "fuse/mount.h"

#if !defined(FUSE_CAP_DIRECT_IO_ALLOW_MMAP) && FUSE_VERSION >= FUSE_MAKE_VERSION(3, 13)
#define PTC_FUSE_AMENDS_INIT
#endif

namespace ptc::fuse {

// Sees the messages of one session. Thread-safe.
class DirectIo {
 public:
  explicit DirectIo(PageCache page_cache) : wanted_(page_cache == PageCache::kBypass) {}

  void Negotiate(fuse_conn_info& connection);
#ifdef PTC_FUSE_AMENDS_INIT
  void NoteRequest(absl::Span<const char> request);
  void AmendReply(absl::Span<iovec> reply);
#endif

  // Settled before the first file is opened.
  bool enabled() const { return enabled_; }

 private:
  const bool wanted_;
  // The id of the kernel's first request, if it makes the offer.
  std::atomic<uint64_t> offer_ = 0;
  std::atomic<bool> enabled_ = false;
};

}  // namespace ptc::fuse
