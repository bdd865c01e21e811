// Works out how a tensor is cut from the boxes that the ranks hold.
#pragma once

#include "absl/types/span.h"
#include "ptc/layouts.h"
#include "ptc/lesson.h"
#include "ptc/shard.h"

namespace ptc {

struct HeldBox {
  int rank = 0;
  const Box* box = nullptr;
};

// The lesson of a tensor whose ranks stated their boxes. `held` is in rank order. What `previous`
// knows of axes that now have size 1 is kept.
Lesson Learn(Layouts& layouts, const Tensor& tensor, absl::Span<const HeldBox> held,
             const Lesson& previous);

}  // namespace ptc
