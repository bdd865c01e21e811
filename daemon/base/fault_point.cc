#include "daemon/base/fault_point.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>

#include "daemon/base/runtime.h"
#include "spdlog/spdlog.h"

namespace ptc {
namespace {

// Null if fault points are off.
const char* FindFolder() {
  const char* folder = secure_getenv("PTC_FAULT_POINTS");
  if (folder == nullptr || *folder == '\0') return nullptr;
  spdlog::warn("PTC_FAULT_POINTS is set, which is for tests: files in {} can stall this daemon",
               folder);
  return folder;
}

}  // namespace

void FaultPoint(const char* name) {
  Runtime::Get().Reach(name);
  static const char* const folder = FindFolder();
  if (folder == nullptr) return;
  const std::string stem = std::string(folder) + "/" + name;
  const std::string held = stem + ".held";
  std::ofstream(stem + ".hits", std::ios::app).put('.');
  std::rename((stem + ".armed").c_str(), held.c_str());  // Fails unless the point is armed.
  while (access(held.c_str(), F_OK) == 0) Sleep(absl::Milliseconds(10));
}

}  // namespace ptc
