#include "daemon/dataset/formats/fixed.h"

#include "absl/strings/str_format.h"

namespace ptc::dataset {
namespace {

class Fixed : public Format {
 public:
  absl::Status Describe(const Input& input, OpenPath, v1::Sources& sources) const override {
    const int64_t size = sources.record_bytes();
    if (const int64_t rest = input.size() % size; rest != 0) {
      return input.ErrorAt(input.size() - rest,
                           absl::StrFormat("the last record has %d of %d bytes. Check "
                                           "--record-bytes, or copy the file again",
                                           rest, size));
    }
    SetStrided(AddSource(input, sources), input.size() / size, 0, size, size);
    return absl::OkStatus();
  }
};

}  // namespace

const Format& FixedFormat() {
  static const Fixed format;
  return format;
}

}  // namespace ptc::dataset
