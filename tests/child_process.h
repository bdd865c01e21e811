// Other processes for tests.
#pragma once

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <functional>
#include <string>
#include <vector>

#include "absl/time/clock.h"

namespace ptc {

// A child that is killed when this is destroyed, or when the thread that started it ends.
class ChildProcess {
 public:
  // Runs `body` in a copy of this process, which exits with its result.
  explicit ChildProcess(const std::function<int()>& body) { Start(body); }

  // Runs a program, found on PATH, and appends its output to the file `log`.
  ChildProcess(std::vector<std::string> command, const std::string& log) {
    std::vector<char*> arguments(command.size() + 1);
    for (size_t i = 0; i < command.size(); ++i) arguments[i] = command[i].data();
    Start([&] {
      const int file = open(log.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
      dup2(file, STDOUT_FILENO);
      dup2(file, STDERR_FILENO);
      execvp(arguments[0], arguments.data());
      perror(arguments[0]);
      return 127;
    });
  }

  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;
  ~ChildProcess() {
    Signal(SIGKILL);
    Wait();
  }

  void Signal(int signal) const {
    if (!ended_) kill(pid_, signal);
  }

  // Returns once SIGSTOP has stopped all its threads.
  void AwaitStop() { Reap(WUNTRACED); }

  bool Running() {
    Reap(WNOHANG);
    return !ended_;
  }

  // Returns its exit status, or -1 if a signal ended it.
  int Wait() {
    Reap(0);
    return WIFEXITED(status_) ? WEXITSTATUS(status_) : -1;
  }

 private:
  void Start(const std::function<int()>& body) {
    pid_ = fork();
    if (pid_ < 0) std::abort();
    if (pid_ > 0) return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    _exit(body());
  }

  void Reap(int options) {
    if (!ended_ && waitpid(pid_, &status_, options) == pid_) ended_ = !WIFSTOPPED(status_);
  }

  pid_t pid_ = 0;
  int status_ = 0;
  bool ended_ = false;
};

// Whether `condition` came to hold, in a time that is ample on a busy machine.
inline bool Eventually(const std::function<bool()>& condition) {
  const absl::Time deadline = absl::Now() + absl::Seconds(60);
  while (!condition()) {
    if (absl::Now() > deadline) return false;
    absl::SleepFor(absl::Milliseconds(10));
  }
  return true;
}

}  // namespace ptc
