#pragma once

#include <string>

#include "absl/status/status.h"

// NOLINTBEGIN(bugprone-macro-parentheses)
// In a struct derived from SharedLibrary, declares a member that calls the library's function of
// this name, in the version that the library's header maps it to.
#define PTC_LIBRARY_FUNCTION(name) \
  decltype(&::name) const name = reinterpret_cast<decltype(&::name)>(Find(PTC_QUOTE(name)))
#define PTC_QUOTE(name) #name
// NOLINTEND(bugprone-macro-parentheses)

namespace ptc::gpu {

// A library that is loaded at run time, and stays so.
class SharedLibrary {
 public:
  explicit SharedLibrary(std::string file);

  // An error if the library or one of its functions is missing. None may then be called.
  const absl::Status& status() const { return status_; }

 protected:
  void* Find(const char* function);

 private:
  const std::string file_;
  void* const handle_;
  absl::Status status_;
};

}  // namespace ptc::gpu
