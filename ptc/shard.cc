#include "ptc/shard.h"

#include "absl/strings/str_cat.h"

namespace ptc {

std::string Tensor::Key() const {
  // Names have no control characters.
  return owner_rank ? absl::StrCat(name, "\t", *owner_rank) : name;
}

int64_t Tensor::SizeBytes() const { return Volume(shape) * ElementBytes(dtype); }

int64_t Shard::SizeBytes() const { return Volume(shape) * ElementBytes(dtype); }

}  // namespace ptc
