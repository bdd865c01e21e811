#include "gpu/turns.h"

#include <algorithm>

namespace ptc::gpu {

int64_t Turns::Offer(int slot) { return offers_[slot] = clock_; }

int64_t Turns::Accept(int slot, uint64_t link, int64_t offered) {
  clock_ = std::max(clock_, offered) + 1;
  settled_[{clock_, link}] = slot;
  return clock_;
}

bool Turns::Settle(int slot, uint64_t link, int64_t turn) {
  const auto offer = offers_.find(slot);
  if (offer == offers_.end() || turn <= offer->second) return false;
  if (!settled_.try_emplace({turn, link}, slot).second) return false;
  offers_.erase(offer);
  clock_ = std::max(clock_, turn);
  return true;
}

std::optional<int> Turns::Next() {
  if (settled_.empty()) return std::nullopt;
  const int64_t turn = settled_.begin()->first.first;
  if (std::ranges::any_of(offers_, [&](const auto& offer) { return offer.second < turn; })) {
    return std::nullopt;
  }
  return settled_.extract(settled_.begin()).mapped();
}

}  // namespace ptc::gpu
