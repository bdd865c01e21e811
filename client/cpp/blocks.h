// The daemon's blocks of shared memory, as a worker borrows and maps them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <span>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "proto/unique_fd.h"

namespace ptc::client {

// A lent block's descriptor. Destroying it returns the block.
class Loan {
 public:
  explicit Loan(UniqueFd file) : file_(std::move(file)) {}
  Loan(Loan&&) = default;
  ~Loan();

  int fd() const { return file_.get(); }

 private:
  UniqueFd file_;
};

// Keeps blocks mapped between loans, since mapping a page costs more than copying it.
class Mappings {
 public:
  // The block's first `size_bytes`, to be touched only during `loan`. They stay mapped until Trim,
  // Clear, or a call that asks more of the same block.
  absl::StatusOr<std::span<std::byte>> Map(uint64_t block, const Loan& loan, int64_t size_bytes,
                                           bool writable);
  // Called for each save from a GPU, after Map. Has `pin` register the block's mapping, unless it
  // has been, and keeps the result until the mapping goes or the block is no longer saved into.
  void Pin(uint64_t block, absl::FunctionRef<std::shared_ptr<void>(std::span<std::byte>)> pin);
  // Unmaps all but the few that were used last.
  void Trim();
  void Clear() { mappings_.clear(); }

 private:
  struct Mapping {
    Mapping(uint64_t block, std::span<std::byte> bytes, bool writable)
        : block(block), bytes(bytes), writable(writable) {}
    Mapping(const Mapping&) = delete;
    Mapping& operator=(const Mapping&) = delete;
    ~Mapping();

    uint64_t block;
    std::span<std::byte> bytes;
    bool writable;
    std::optional<std::shared_ptr<void>> pin;
    int64_t last_save = 0;
  };

  // The most recently used comes first.
  std::list<Mapping> mappings_;
  int64_t saves_ = 0;
};

}  // namespace ptc::client
