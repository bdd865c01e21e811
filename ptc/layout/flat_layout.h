// Flat buffers: local arrays joined into buckets, each of which is cut into equal parts.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "ptc/geometry/shard.h"
#include "ptc/layout/layout.h"
#include "ptc/layout/rank_grid.h"
#include "ptc/layout/spec_data.h"

namespace ptc {

// One buffer on one mesh. A rank's array is its part of each bucket, in order. Not thread-safe.
class FlatLayout {
 public:
  struct Member {
    // Its array, before it is flattened.
    Layout layout;
    bool shared_embedding = false;
  };

  FlatLayout(const FlatBuffer::Packing& packing, AxisGroup axes, AxisGroup stages,
             std::vector<Member> members);

  const std::vector<Member>& members() const { return members_; }
  // The length of the rank's array, with padding.
  int64_t Length(int rank) const;
  // Describes what the rank's array has of a member, or of its padding, as pieces of `tensor`.
  void AppendPieces(const Layout& layout, int rank, int tensor, std::vector<Piece>& pieces) const;

  // Equal for buffers that are laid out alike. `kind` is a short stand-in for it.
  std::string Signature() const;
  int kind() const { return kind_; }
  void set_kind(int kind) { kind_ = kind; }

 private:
  struct Slot {
    // In the whole buffer; empty for a member that these ranks lack.
    Range elements;
    Range bucket;
  };
  // The whole buffer of the ranks that differ only along `axes_`.
  struct Buffer {
    std::vector<Slot> slots;
    int64_t length = 0;
  };

  const Buffer& BufferOf(int rank) const;
  std::vector<int> Order(int rank) const;

  FlatBuffer::Packing packing_;
  AxisGroup axes_;
  AxisGroup stages_;
  std::vector<Member> members_;
  int kind_ = 0;
  mutable absl::node_hash_map<int, Buffer> buffers_;
};

}  // namespace ptc
