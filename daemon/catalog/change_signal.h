#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace ptc {

// A few words of a mapped file, through which the processes on one SQLite catalog signal each
// other. It has no lock, so a process may freeze or die at any point. Thread-safe.
class ChangeSignal {
 public:
  // Creates the file if needed.
  static absl::StatusOr<std::unique_ptr<ChangeSignal>> Open(const std::string& path);

  ChangeSignal(const ChangeSignal&) = delete;
  ChangeSignal& operator=(const ChangeSignal&) = delete;
  ~ChangeSignal();

  // Wakes all waiters in all processes.
  void Ring();
  uint32_t rings() const;
  // Returns once rings() differs from `seen` or `timeout` has passed, and at times sooner.
  void Wait(uint32_t seen, absl::Duration timeout) const;

  // When a writer last found itself locked out, on the steady clock.
  int64_t stalled_ns() const;
  void set_stalled_ns(int64_t now_ns);

 private:
  struct Words;
  explicit ChangeSignal(Words* words) : words_(words) {}

  Words* const words_;
};

}  // namespace ptc
