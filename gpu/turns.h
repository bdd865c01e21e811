#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <utility>

namespace ptc::gpu {

// Puts a node's transfers in an order that all nodes agree on.
//
// NCCL's sends and receives wait for their other half, and a GPU may run them one at a time. Nodes
// that launch them as they come can then wait for each other in a ring. So the two ends give each
// transfer a turn from their logical clocks (Skeen's ordering), and every node launches its own by
// rising turn. The earliest unfinished transfer is then first in line at both of its ends.
class Turns {
 public:
  // The sender's first step. Returns a time that the turn will be later than. Until the offer is
  // settled or withdrawn, it holds up the transfers that it might come before.
  int64_t Offer(int slot);
  // The receiver's step. Returns the turn.
  int64_t Accept(int slot, uint64_t link, int64_t offered);
  // The sender's second step. False if the turn is not one that the offer allows.
  bool Settle(int slot, uint64_t link, int64_t turn);
  void Withdraw(int slot) { offers_.erase(slot); }

  // Takes the slot to launch next, if no earlier turn can still come.
  std::optional<int> Next();

 private:
  int64_t clock_ = 0;
  // By slot.
  std::map<int, int64_t> offers_;
  // Slots by turn and link. A link has one receiver, which gives no turn twice.
  std::map<std::pair<int64_t, uint64_t>, int> settled_;
};

}  // namespace ptc::gpu
