#include "daemon/access/token.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "proto/unique_fd.h"
#include "ptc/status.h"

namespace ptc {
namespace {

constexpr size_t kMinTokenBytes = 16;
constexpr size_t kMaxTokenBytes = 4096;

absl::Status Make(const std::filesystem::path& path) {
  std::error_code ignored;  // mkostemp reports it.
  std::filesystem::create_directories(path.parent_path(), ignored);
  std::string random(16, '\0');
  std::string draft = path.string() + ".XXXXXX";
  const UniqueFd file(mkostemp(draft.data(), O_CLOEXEC));
  bool made = file.valid() && getentropy(random.data(), random.size()) == 0;
  const std::string line = absl::BytesToHexString(random) + "\n";
  made = made && write(file.get(), line.data(), line.size()) == std::ssize(line) &&
         fsync(file.get()) == 0 && (link(draft.c_str(), path.c_str()) == 0 || errno == EEXIST);
  const int error = made ? 0 : errno;
  if (file.valid()) unlink(draft.c_str());
  return absl::ErrnoToStatus(error, "cannot create the --token-file " + path.string());
}

}  // namespace

absl::StatusOr<std::string> ReadOrMakeToken(const std::filesystem::path& path) {
  if (access(path.c_str(), F_OK) != 0) PTC_RETURN_IF_ERROR(Make(path));
  const UniqueFd file(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  struct stat status = {};
  if (!file.valid() || fstat(file.get(), &status) != 0) {
    return absl::ErrnoToStatus(errno, "cannot read the --token-file " + path.string());
  }
  if (status.st_uid != geteuid() || (status.st_mode & (S_IRWXG | S_IRWXO)) != 0) {
    return absl::PermissionDeniedError(
        absl::StrCat("the token in ", path.string(),
                     " is open to another user; delete the file to get a new one"));
  }
  std::string token(kMaxTokenBytes, '\0');
  token.resize(std::max<ssize_t>(read(file.get(), token.data(), token.size()), 0));
  absl::StripAsciiWhitespace(&token);
  if (token.size() >= kMinTokenBytes && std::ranges::all_of(token, absl::ascii_isgraph))
    return token;
  return absl::InvalidArgumentError(
      absl::StrCat(path.string(), " does not hold a token of ", kMinTokenBytes,
                   " or more printable characters; delete the file to get a new one"));
}

bool SecretsEqual(const std::string& a, const std::string& b) {
  if (a.size() != b.size()) return false;
  int difference = 0;
  for (size_t i = 0; i < a.size(); ++i) difference |= a[i] ^ b[i];
  return difference == 0;
}

}  // namespace ptc
