#pragma once

#include <atomic>
#include <concepts>
#include <functional>
#include <memory>
#include <utility>

#include "daemon/base/runtime.h"

namespace ptc {

// A thread of the runtime, or none. Destroying it, or assigning to it, waits for it to end.
class Thread {
 public:
  Thread() = default;
  // Calls `function` with copies of the arguments.
  template <typename Function, typename... Arguments>
    requires std::invocable<Function&, Arguments&...>
  explicit Thread(Function function, Arguments... arguments)
      : ended_(std::make_shared<std::atomic<bool>>(false)),
        thread_(Runtime::Get().Start(
            [ended = ended_,
             body = std::bind_front(std::move(function), std::move(arguments)...)]() mutable {
              body();
              *ended = true;
            })) {}

  // Whether there is one that has not been joined.
  bool joinable() const { return thread_ != nullptr; }
  // Whether Join would have to wait for its function.
  bool running() const { return joinable() && !*ended_; }
  // Waits for it to end, if there is one.
  void Join() { thread_.reset(); }

 private:
  std::shared_ptr<std::atomic<bool>> ended_;
  std::unique_ptr<Runtime::Started> thread_;
};

}  // namespace ptc
