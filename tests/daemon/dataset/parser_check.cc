#include "tests/daemon/dataset/parser_check.h"

#include <algorithm>

#include "daemon/dataset/survey.h"
#include "ptc/status.h"
#include "tests/daemon/dataset/memory_input.h"

namespace ptc::dataset {
namespace {

constexpr int64_t kMaxSamples = 256;

// The file "/a.idx", and "/a.bin" for it to refer to.
struct Files {
  std::string main;
  std::string data = std::string(4096, 'd');
  v1::Sources sources;

  absl::StatusOr<InputPtr> Open(const std::string& path) const {
    if (path != "/a.idx" && path != "/a.bin") return absl::NotFoundError(path);
    return std::make_shared<MemoryInput>(path, path == "/a.idx" ? main : data);
  }
  InputPtr Source(int file) const { return *Open(sources.files(file).path()); }

  absl::StatusOr<std::vector<Sample>> Parse(const v1::DatasetOptions& options, int pieces) {
    const auto open = [&](const std::string& path) { return Open(path); };
    PTC_ASSIGN_OR_RETURN(sources, Survey({"/a.idx"}, options, open));
    const Format& format = **FindFormat(sources.format());
    if (!format.ScansPieces()) pieces = 1;
    std::vector<Sample> samples;
    for (int file = 0; file < sources.files_size(); ++file) {
      const v1::Source& source = sources.files(file);
      for (int64_t i = 0; i < source.samples(); ++i) {
        const int64_t begin = source.strided().offset_bytes() + i * source.strided().stride_bytes();
        samples.push_back({file, {begin, begin + source.strided().sample_bytes()}});
      }
      const ByteRange all = {source.scanned().begin(), source.scanned().end()};
      for (int i = 0; source.has_scanned() && i < pieces; ++i) {
        const ByteRange piece = {all.begin + all.size() * i / pieces,
                                 all.begin + all.size() * (i + 1) / pieces};
        const auto add = [&](ByteRange range, uint16_t tag) {
          samples.push_back({file, range, tag});
          return absl::OkStatus();
        };
        PTC_RETURN_IF_ERROR(format.Scan(source, *Source(source.scanned().file()), piece, add));
      }
    }
    return samples;
  }

  absl::StatusOr<Files> Assemble(const std::vector<Sample>& samples) const {
    const Format& format = **FindFormat(sources.format());
    const auto open = [&](int file) -> absl::StatusOr<InputPtr> { return Source(file); };
    PTC_ASSIGN_OR_RETURN(const Part part, format.Assemble(sources, samples, open));
    std::string bytes(part.content.size(), '\0');
    for (const SourceRead& read : part.content.Resolve(0, absl::MakeSpan(bytes))) {
      PTC_RETURN_IF_ERROR(Source(read.file)->ReadAt(read.offset, read.out));
    }
    if (format.CompanionExtension().empty()) return Files{bytes};
    return Files{format.Companion(sources, samples), bytes};
  }
};

}  // namespace

absl::StatusOr<int64_t> CheckParser(const std::string& format, std::string_view bytes) {
  v1::DatasetOptions options;
  options.set_format(format == "windows" ? "megatron" : format);
  if (format == "windows") options.set_sequence_length(3);
  Files files = {std::string(bytes)};
  const auto in_pieces = files.Parse(options, 5);
  const auto samples = files.Parse(options, 1);
  if (samples.ok() != in_pieces.ok() ||
      (samples.ok() &&
       !std::ranges::equal(*samples, *in_pieces, {}, &Sample::range, &Sample::range))) {
    return absl::InternalError("scanning in pieces gives another result");
  }
  if (!samples.ok() || samples->empty()) return 0;

  // Each twice in a row, which is the hardest order for tar.
  std::vector<Sample> chosen;
  for (const Sample& sample : *samples) {
    if (sample.range.begin < 0 || sample.range.size() < 0 ||
        sample.range.end > files.sources.files(sample.file).size_bytes()) {
      return absl::InternalError("a sample is outside its file");
    }
    if (chosen.size() < kMaxSamples) chosen.insert(chosen.end(), 2, sample);
  }
  PTC_ASSIGN_OR_RETURN(Files part, files.Assemble(chosen));
  if (files.sources.format() == "index") return std::ssize(*samples);
  // A line that has come first may look like the signature of a compressed file.
  if (files.sources.format() == "text") part.main.insert(0, "\n");
  options.set_format(files.sources.format());
  options.clear_sequence_length();
  PTC_ASSIGN_OR_RETURN(const std::vector<Sample> again, part.Parse(options, 1));
  if (again.size() != chosen.size()) return absl::InternalError("a part has other samples");
  return std::ssize(*samples);
}

}  // namespace ptc::dataset
