// The process in which a Pump runs CUDA and NCCL: this same program, started again.
#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/unique_fd.h"

namespace ptc::gpu {

// A program that starts pumps calls this first in main. In a pump's child it does not return.
void BecomePumpChildIfAsked(int argc, char** argv);

class PumpChild {
 public:
  PumpChild() = default;
  PumpChild(const PumpChild&) = delete;
  PumpChild& operator=(const PumpChild&) = delete;
  ~PumpChild() { Stop(); }

  // `defaults` are NAME=VALUE, for the variables that this process's environment does not set.
  absl::Status Start(const UniqueFd& memory, const std::vector<std::string>& defaults);
  // Lets it abort its communicators and exit, and kills it if that takes long.
  void Stop();

  int socket() const { return socket_.get(); }
  pid_t pid() const { return pid_; }

 private:
  bool Reap(absl::Duration wait) const;

  UniqueFd socket_;
  pid_t pid_ = 0;
  bool running_ = false;
};

}  // namespace ptc::gpu
