#include "tests/sim/machine.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"

namespace ptc::sim {

Machine::Machine(const Surroundings& around, std::string name)
    : around_(around),
      name_(std::move(name)),
      process_(std::make_shared<Process>(Process{name_})),
      supervisor_(&Machine::Supervise, this) {}

Machine::~Machine() {
  closing_ = true;
  Stop(Instant::InfinitePast());
  supervisor_.Join();
  while (daemons_ > 0) Sleep(absl::Milliseconds(100));
  std::filesystem::remove_all(ArenaDir());
}

std::filesystem::path Machine::ArenaDir() const {
  return around_.world.dir / absl::StrCat(name_, "-", arena_number_);
}

std::shared_ptr<Daemon> Machine::daemon() const {
  return daemon_ != nullptr && daemon_->serving() ? daemon_ : nullptr;
}

std::shared_ptr<Pipe> Machine::Connect() {
  return daemon_ != nullptr ? daemon_->Connect(process_) : nullptr;
}

Holdings Machine::holdings() const {
  return daemon_ != nullptr && daemon_->opened() ? daemon_->holdings() : left_;
}

void Machine::Supervise() {
  around_.world.scheduler.Enter(process_);
  while (!closing_) {
    if (daemon_ != nullptr || arena_in_use_ == arena_number_ || Now() < restart_) {
      Sleep(absl::Milliseconds(100));
      continue;
    }
    const auto destroy = [this, number = arena_number_, dir = ArenaDir()](Daemon* ended) {
      delete ended;
      if (number != arena_number_) std::filesystem::remove_all(dir);
      if (number == arena_in_use_) arena_in_use_ = -1;
      --daemons_;
    };
    ++daemons_;
    arena_in_use_ = arena_number_;
    const std::shared_ptr<Daemon> daemon(new Daemon(around_, name_, ArenaDir()), destroy);
    daemon_ = daemon;
    absl::Status status = daemon->Open();
    if (status.ok()) status = daemon->Join();
    spdlog::info("the daemon has started: {}", status.ToString());
    if (!status.ok() && daemon_ == daemon) Stop(Now() + absl::Seconds(1));
  }
}

void Machine::End(Instant restart, void (Daemon::*how)()) {
  restart_ = std::max(restart_, restart);
  if (daemon_ == nullptr) return;
  left_ = holdings();
  ((*daemon_).*how)();
  // Its destructor waits for its threads.
  around_.world.scheduler.Detach(process_, [daemon = std::exchange(daemon_, nullptr)] {});
}

void Machine::Stop(Instant restart) {
  around_.world.scheduler.WithoutPreemption([&] { End(restart, &Daemon::Shutdown); });
}

bool Machine::Crash(Instant restart) {
  if (daemon_ == nullptr) return false;
  around_.world.scheduler.WithoutPreemption([&] {
    const std::filesystem::path old = ArenaDir();
    ++arena_number_;
    if (std::filesystem::exists(old)) std::filesystem::copy(old, ArenaDir());
    End(restart, &Daemon::Disconnect);
  });
  return true;
}

void Machine::Wipe(Instant restart) {
  around_.world.scheduler.WithoutPreemption([&] {
    End(restart, &Daemon::Disconnect);
    for (const auto& [snapshot, elements] : std::exchange(left_, {})) wiped_[snapshot] |= elements;
    if (arena_in_use_ != arena_number_) std::filesystem::remove_all(ArenaDir());
    ++arena_number_;
  });
}

}  // namespace ptc::sim
