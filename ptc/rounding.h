// Rounding, for a `value` that is not negative and a positive `step`.
#pragma once

#include <cstdint>

namespace ptc {

inline int64_t CeilDiv(int64_t value, int64_t step) { return (value + step - 1) / step; }
inline int64_t RoundUp(int64_t value, int64_t step) { return CeilDiv(value, step) * step; }

}  // namespace ptc
