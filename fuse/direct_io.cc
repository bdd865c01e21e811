#include "fuse/direct_io.h"

#include <cstring>

#include "linux/fuse.h"

namespace ptc::fuse {

void DirectIo::Negotiate([[maybe_unused]] fuse_conn_info& connection) {
#ifdef FUSE_CAP_DIRECT_IO_ALLOW_MMAP
  enabled_ = wanted_ && (connection.capable & FUSE_CAP_DIRECT_IO_ALLOW_MMAP) != 0;
  if (enabled_) connection.want |= FUSE_CAP_DIRECT_IO_ALLOW_MMAP;
#endif
}

#ifdef PTC_FUSE_AMENDS_INIT
namespace {

// FUSE_DIRECT_IO_ALLOW_MMAP, as a bit of the second word of flags.
constexpr uint32_t kAllowMmap = 1 << 4;

struct InitRequest {
  fuse_in_header header;
  fuse_init_in body;
};

}  // namespace

void DirectIo::NoteRequest(absl::Span<const char> request) {
  InitRequest init = {};
  if (!wanted_ || request.size() < sizeof(init)) return;
  std::memcpy(&init, request.data(), sizeof(init));
  if (init.header.opcode == FUSE_INIT && (init.body.flags & FUSE_INIT_EXT) != 0 &&
      (init.body.flags2 & kAllowMmap) != 0) {
    offer_ = init.header.unique;
  }
}

void DirectIo::AmendReply(absl::Span<iovec> reply) {
  if (enabled_ || reply.size() != 2 || reply[1].iov_len < sizeof(fuse_init_out) || offer_ == 0 ||
      static_cast<const fuse_out_header*>(reply[0].iov_base)->unique != offer_) {
    return;
  }
  auto& init = *static_cast<fuse_init_out*>(reply[1].iov_base);
  init.flags |= FUSE_INIT_EXT;
  init.flags2 |= kAllowMmap;
  enabled_ = true;
}
#endif

}  // namespace ptc::fuse
