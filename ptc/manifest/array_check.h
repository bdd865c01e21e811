// Checks what a worker says about its arrays, before anything is computed from it.
#pragma once

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "ptc/manifest/part.h"

namespace ptc {

// Fails with InvalidArgument, naming the array, unless the names are valid and distinct, the sizes
// are within the limits, and stated boxes lie apart within both their array and their tensor.
absl::Status CheckArrays(absl::Span<const Array> arrays);

// The box of that shape at `offset`.
Box BoxAt(const Dims& offset, const Dims& shape);

}  // namespace ptc
