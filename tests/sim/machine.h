#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "daemon/base/thread.h"
#include "tests/sim/daemon.h"

namespace ptc::sim {

// A node's shared memory, and a daemon that is started again whenever it has ended.
class Machine {
 public:
  Machine(const Surroundings& around, std::string name);
  // Stops the daemon.
  ~Machine();

  const std::string& name() const { return name_; }
  const std::shared_ptr<Process>& process() const { return process_; }
  // Null unless one is serving.
  std::shared_ptr<Daemon> daemon() const;
  // Null if no daemon takes the connection.
  std::shared_ptr<Pipe> Connect();

  // What is in its memory, whether or not a daemon runs.
  Holdings holdings() const;
  // All that was there when it was wiped.
  const Holdings& wiped() const { return wiped_; }

  // Each ends the daemon, if there is one. The next starts at `restart`, or when the last has gone.
  void Stop(Instant restart);
  // False if there was none.
  bool Crash(Instant restart);
  // The memory is lost too.
  void Wipe(Instant restart);

 private:
  void Supervise();
  void End(Instant restart, void (Daemon::*how)());
  std::filesystem::path ArenaDir() const;

  const Surroundings& around_;
  const std::string name_;
  const std::shared_ptr<Process> process_;
  // A daemon that has crashed runs on for a while, so its successor gets a copy of the arena.
  int arena_number_ = 0;
  // What the last daemon left.
  Holdings left_;
  Holdings wiped_;

  std::shared_ptr<Daemon> daemon_;
  // How many have yet to be destroyed, and the arena of the last if it is among them; else -1.
  int daemons_ = 0;
  int arena_in_use_ = -1;
  Instant restart_;
  bool closing_ = false;
  Thread supervisor_;
};

}  // namespace ptc::sim
