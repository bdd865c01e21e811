#pragma once

#include <cstddef>
#include <optional>
#include <string_view>

namespace ptc::dataset {

// Where `text` stops being one JSON value, if it does. Encoding is not checked.
//
// It accepts what Python's json module writes and reads: NaN, Infinity, numbers of any size and
// lone surrogates. All occur in real datasets, and the JSON libraries refuse them.
std::optional<size_t> FindJsonError(std::string_view text);

}  // namespace ptc::dataset
