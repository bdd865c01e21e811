#include "gpu/shared_library.h"

#include <dlfcn.h>

#include "absl/strings/str_cat.h"

namespace ptc::gpu {

SharedLibrary::SharedLibrary(std::string file)
    : file_(std::move(file)), handle_(dlopen(file_.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (handle_ == nullptr) status_ = absl::FailedPreconditionError(dlerror());
}

void* SharedLibrary::Find(const char* function) {
  if (!status_.ok()) return nullptr;
  void* address = dlsym(handle_, function);
  if (address == nullptr) {
    status_ = absl::FailedPreconditionError(absl::StrCat(file_, " is too old to have ", function));
  }
  return address;
}

}  // namespace ptc::gpu
