// Works out how a tensor is cut from the boxes that the ranks hold.
#pragma once

#include "absl/types/span.h"
#include "ptc/geometry/shard.h"
#include "ptc/layout/layouts.h"
#include "ptc/layout/learned_layout.h"

namespace ptc {

struct HeldBox {
  int rank = 0;
  const Box* box = nullptr;
};

// The learned layout of a tensor whose ranks stated their boxes. `held` is in rank order. What
// `previous` knows of axes that now have size 1 is kept.
LearnedLayout Learn(Layouts& layouts, const Tensor& tensor, absl::Span<const HeldBox> held,
                    const LearnedLayout& previous);

}  // namespace ptc
