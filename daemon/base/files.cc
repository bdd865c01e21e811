#include "daemon/base/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <sstream>

#include "absl/strings/str_cat.h"

namespace ptc {

absl::Status FileError(const char* verb, const std::filesystem::path& path) {
  const int error = errno;
  return absl::ErrnoToStatus(error, absl::StrCat("cannot ", verb, " ", path.string()));
}

absl::StatusOr<UniqueFd> ClaimFolder(const std::filesystem::path& path) {
  std::error_code ignored;  // mkdir reports it.
  std::filesystem::create_directories(path.parent_path(), ignored);
  if (mkdir(path.c_str(), 0700) != 0 && errno != EEXIST) return FileError("create", path);
  UniqueFd fd(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  struct stat info{};
  if (!fd.valid() || fstat(fd.get(), &info) != 0) return FileError("open", path);
  if (info.st_uid != geteuid()) {
    return absl::PermissionDeniedError(absl::StrCat(path.string(), " belongs to another user"));
  }
  if (flock(fd.get(), LOCK_EX | LOCK_NB) != 0) {
    return absl::AlreadyExistsError(absl::StrCat("another ptcd is using ", path.string()));
  }
  return fd;
}

absl::Status ReplaceFile(const std::filesystem::path& path, const std::string& content) {
  const std::string draft = path.string() + ".draft";
  const UniqueFd fd(
      open(draft.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NOFOLLOW, 0600));
  bool ok = fd.valid();
  for (size_t done = 0; ok && done < content.size();) {
    const ssize_t written = write(fd.get(), content.data() + done, content.size() - done);
    ok = written > 0;
    done += written;
  }
  if (ok && rename(draft.c_str(), path.c_str()) == 0) return absl::OkStatus();
  absl::Status error = FileError("write", path);
  unlink(draft.c_str());
  return error;
}

std::optional<std::string> ReadFile(const std::filesystem::path& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) return std::nullopt;
  std::ostringstream content;
  content << file.rdbuf();
  return std::move(content).str();
}

}  // namespace ptc
