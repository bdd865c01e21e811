// A worker that may write a block may also shorten its file, and tmpfs has no way to forbid that.
// The daemon's next access would raise SIGBUS and end it, for all users. In a guarded mapping the
// lost pages read as zeros instead, which that worker could have written anyway.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ptc {

// `data` maps the first `size_bytes` of `fd`, which stays open until Unguard.
void GuardAgainstTruncation(std::byte* data, int64_t size_bytes, int fd);
void Unguard(std::byte* data);

}  // namespace ptc
