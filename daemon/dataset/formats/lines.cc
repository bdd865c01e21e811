#include "daemon/dataset/formats/lines.h"

#include <unistr.h>

#include <algorithm>
#include <optional>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"
#include "daemon/dataset/formats/json_syntax.h"
#include "ptc/status.h"

namespace ptc::dataset {
namespace {

constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
// A line is held in memory while it is checked.
constexpr int64_t kMaxLineBytes = 256 << 20;
// Of longer lines the process holds one at a time, however many threads scan.
constexpr int64_t kShortLineBytes = 4 << 20;

// The size of `bytes` if no line ends in it.
size_t FindLineEnd(std::string_view bytes) {
  // In strides, or each line of a file with only one kind of end would search all the rest.
  constexpr size_t kStride = 1024;
  for (size_t at = 0; at < bytes.size(); at += kStride) {
    const std::string_view stride = bytes.substr(at, kStride);
    const size_t feed = stride.find('\n');
    const size_t end = std::min(feed, stride.substr(0, feed).find('\r'));
    if (end != std::string_view::npos) return at + end;
  }
  return bytes.size();
}

bool IsBlank(std::string_view line) {
  // DOS programs end a file with Ctrl-Z.
  return std::ranges::all_of(line, [](char c) { return absl::ascii_isspace(c) || c == '\x1a'; });
}

// The rest of the line at `at`, or null if that is over kShortLineBytes.
absl::StatusOr<std::optional<std::string_view>> ReadShortLine(const Input& input, Window& window,
                                                              int64_t at) {
  for (int64_t wanted = 1;;) {
    PTC_ASSIGN_OR_RETURN(const std::string_view bytes, window.At(at, wanted));
    const std::string_view line = bytes.substr(0, FindLineEnd(bytes));
    if (line.size() < bytes.size() || at + std::ssize(line) >= input.size()) return line;
    if (line.size() >= kShortLineBytes) return std::nullopt;
    wanted = std::min(2 * std::ssize(line), kShortLineBytes);
  }
}

// Where the line at `range.begin` ends, or `range.end` if it ends no sooner. Keeps none of it.
absl::StatusOr<int64_t> SkipLine(Window& window, ByteRange range) {
  while (range.begin < range.end) {
    PTC_ASSIGN_OR_RETURN(const std::string_view bytes, window.At(range.begin, 1));
    const size_t length = FindLineEnd(bytes);
    range.begin += static_cast<int64_t>(length);
    if (length < bytes.size() || bytes.empty()) break;
  }
  return std::min(range.begin, range.end);
}

// Joining files leaves marks at the start of any line.
std::string_view WithoutMarks(std::string_view line) {
  while (line.starts_with(kByteOrderMark)) line.remove_prefix(kByteOrderMark.size());
  return line;
}

absl::Status VisitLine(int64_t at, std::string_view whole, LineVisitor visit) {
  const std::string_view line = WithoutMarks(whole);
  return IsBlank(line) ? absl::OkStatus() : visit(at + std::ssize(whole) - std::ssize(line), line);
}

// Returns where the line ends.
absl::StatusOr<int64_t> VisitLongLine(const Input& input, Window& window, int64_t at,
                                      LineVisitor visit) {
  PTC_ASSIGN_OR_RETURN(const int64_t end, SkipLine(window, {at, at + kMaxLineBytes + 1}));
  if (end - at > kMaxLineBytes) {
    return input.ErrorInLine(
        at, absl::StrFormat("the line is longer than %d MiB. Split it, or name the file's --format",
                            kMaxLineBytes >> 20));
  }
  static absl::Mutex one_at_a_time(absl::kConstInit);
  const absl::MutexLock lock(&one_at_a_time);
  PTC_ASSIGN_OR_RETURN(const std::string line, input.ReadUpTo(at, end - at));
  PTC_RETURN_IF_ERROR(VisitLine(at, line, visit));
  return end;
}

class Lines : public Format {
 public:
  explicit Lines(bool json) : json_(json) {}

  bool ScansPieces() const override { return true; }

  absl::Status Scan(const v1::Source&, const Input& input, ByteRange piece,
                    SampleSink sink) const override {
    return ForEachLine(input, piece, [&](int64_t offset, std::string_view line) {
      if (const std::optional<std::string> problem = FindProblem(line)) {
        return input.ErrorInLine(offset, *problem);
      }
      return sink({offset, offset + std::ssize(line)}, 0);
    });
  }

  absl::StatusOr<Part> Assemble(const v1::Sources&, absl::Span<const Sample> samples,
                                OpenSource) const override {
    return JoinSamples(samples, "", "\n");
  }

 private:
  std::optional<std::string> FindProblem(std::string_view line) const {
    if (const size_t at = line.find('\0'); at != std::string_view::npos) {
      return absl::StrFormat(
          "byte %d of the line is NUL, so the file is damaged, binary or UTF-16. Save it as "
          "UTF-8 text, or name its --format",
          at + 1);
    }
    const auto* bytes = reinterpret_cast<const uint8_t*>(line.data());
    if (const uint8_t* invalid = u8_check(bytes, line.size())) {
      return absl::StrFormat(
          "byte %d of the line (0x%02x) is not UTF-8. Convert the file, such as with: iconv -f "
          "WINDOWS-1252 -t UTF-8",
          invalid - bytes + 1, *invalid);
    }
    const std::optional<size_t> error = json_ ? FindJsonError(line) : std::nullopt;
    if (!error) return std::nullopt;
    if (*error == line.size()) {
      return "the line ends within a JSON value. If the file is truncated, copy it again; if "
             "values span lines, put each on one, such as with: jq -c";
    }
    return absl::StrFormat(
        "invalid JSON at byte %d of the line. Repair or remove the line, or use --format text",
        *error + 1);
  }

  bool json_;
};

}  // namespace

const Format& TextFormat() {
  static const Lines format(/*json=*/false);
  return format;
}

const Format& JsonlFormat() {
  static const Lines format(/*json=*/true);
  return format;
}

absl::Status ForEachLine(const Input& input, ByteRange piece, LineVisitor visit) {
  Window window(input);
  // Of the line before. The one that holds the byte before the piece belongs to an earlier piece.
  int64_t end = -1;
  if (piece.begin > 0) {
    PTC_ASSIGN_OR_RETURN(end, SkipLine(window, {piece.begin - 1, piece.end}));
  }
  for (int64_t at = end + 1; at < piece.end; at = end + 1) {
    PTC_ASSIGN_OR_RETURN(const std::optional<std::string_view> line,
                         ReadShortLine(input, window, at));
    if (line) {
      end = at + std::ssize(*line);
      PTC_RETURN_IF_ERROR(VisitLine(at, *line, visit));
    } else {
      PTC_ASSIGN_OR_RETURN(end, VisitLongLine(input, window, at, visit));
    }
  }
  return absl::OkStatus();
}

std::vector<std::string_view> SplitLines(std::string_view text) {
  std::vector<std::string_view> lines;
  while (!text.empty()) {
    const size_t length = FindLineEnd(text);
    const std::string_view line = WithoutMarks(text.substr(0, length));
    if (!IsBlank(line)) lines.push_back(line);
    text.remove_prefix(std::min(length + 1, text.size()));
  }
  return lines;
}

bool LooksLikeJsonl(std::string_view head) {
  if (head.starts_with(kByteOrderMark)) head.remove_prefix(kByteOrderMark.size());
  while (!head.empty() && absl::ascii_isspace(head.front())) head.remove_prefix(1);
  if (!head.starts_with('{')) return false;
  // A first line that is longer than `head` is valid as far as it goes.
  return FindJsonError(head.substr(0, FindLineEnd(head))).value_or(head.size()) == head.size();
}

}  // namespace ptc::dataset
