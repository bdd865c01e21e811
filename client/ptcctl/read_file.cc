#include "client/ptcctl/read_file.h"

#include <fcntl.h>

#include <array>
#include <cerrno>

#include "absl/strings/str_cat.h"
#include "proto/unique_fd.h"
#include "ptc/status.h"
#include "ptc/url.h"

namespace ptc::ctl {

absl::StatusOr<std::string> ReadFile(const std::string& kind, const std::string& path,
                                     size_t max_bytes) {
  PTC_RETURN_IF_ERROR(CheckNotUrl(path));
  const std::string failure = absl::StrCat("cannot read the ", kind, " ", path);
  const UniqueFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file.valid()) return absl::ErrnoToStatus(errno, failure);
  std::string text;
  std::array<char, 1 << 16> buffer{};
  while (text.size() <= max_bytes) {
    const ssize_t count = read(file.get(), buffer.data(), buffer.size());
    if (count < 0) return absl::ErrnoToStatus(errno, failure);
    if (count == 0) return text;
    text.append(buffer.data(), count);
  }
  return absl::InvalidArgumentError(absl::StrCat(failure, ": it is over ", max_bytes, " bytes"));
}

}  // namespace ptc::ctl
