#include "daemon/dataset/corpus.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "daemon/dataset/indexer.h"
#include "daemon/dataset/survey.h"
#include "ptc/status.h"

namespace ptc::dataset {
namespace {

class CorpusInput : public Input {
 public:
  CorpusInput(Corpus& corpus, int file)
      : Input(corpus.sources().files(file).path(), StampOf(corpus.sources().files(file))),
        corpus_(corpus),
        file_(file) {}

  absl::Status ReadAt(int64_t offset, absl::Span<char> out) const override {
    return corpus_.Read({{file_, offset, out}});
  }

 private:
  Corpus& corpus_;
  int file_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Corpus>> Corpus::Create(const std::string& sources,
                                                       const Storage& storage) {
  v1::Sources parsed;
  if (!parsed.ParseFromString(sources)) return absl::DataLossError("the source list is damaged");
  if (parsed.version() != kSourcesVersion) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the source list has version %d, which needs a newer ptcd", parsed.version()));
  }
  PTC_ASSIGN_OR_RETURN(const Format* format, FindFormat(parsed.format()));
  return std::shared_ptr<Corpus>(new Corpus(std::move(parsed), *format, storage));
}

Corpus::Corpus(v1::Sources sources, const Format& format, const Storage& storage)
    : sources_(std::move(sources)), format_(format), storage_(storage) {
  for (const v1::Source& source : sources_.files()) {
    first_sample_.push_back(first_sample_.back() + source.samples());
    first_entry_.push_back(first_entry_.back() + (source.has_scanned() ? source.samples() : 0));
  }
}

absl::StatusOr<std::vector<Sample>> Corpus::Locate(absl::Span<const int64_t> numbers) {
  if (first_entry_.back() == 0) return LocateIn(nullptr, numbers);
  PTC_ASSIGN_OR_RETURN(std::shared_ptr<const IndexFile> index, Index(nullptr));
  absl::StatusOr<std::vector<Sample>> samples = LocateIn(index.get(), numbers);
  if (!absl::IsDataLoss(samples.status())) return samples;
  PTC_ASSIGN_OR_RETURN(index, Index(index.get()));
  return LocateIn(index.get(), numbers);
}

absl::StatusOr<std::vector<Sample>> Corpus::LocateIn(const IndexFile* index,
                                                     absl::Span<const int64_t> numbers) const {
  std::vector<Sample> samples;
  samples.reserve(numbers.size());
  for (const int64_t number : numbers) {
    if (number < 0 || number >= first_sample_.back()) {
      return absl::OutOfRangeError(absl::StrFormat("there is no sample %d", number));
    }
    Sample& sample = samples.emplace_back();
    sample.file = std::ranges::upper_bound(first_sample_, number) - first_sample_.begin() - 1;
    const v1::Source& source = sources_.files(sample.file);
    const int64_t within = number - first_sample_[sample.file];
    if (source.has_strided()) {
      const v1::Source::Strided& layout = source.strided();
      sample.range.begin = layout.offset_bytes() + within * layout.stride_bytes();
      sample.range.end = sample.range.begin + layout.sample_bytes();
    } else {
      PTC_RETURN_IF_ERROR(index->Find(first_entry_[sample.file] + within, sample));
    }
  }
  return samples;
}

absl::StatusOr<std::shared_ptr<const IndexFile>> Corpus::Index(const IndexFile* damaged) {
  const absl::MutexLock lock(&mutex_);
  if (index_ != nullptr && index_.get() != damaged) return index_;
  const std::filesystem::path path = storage_.index_dir / sources_.index_name();
  auto index = IndexFile::Open(path);
  if (!index.ok() || damaged != nullptr) {
    const Indexer indexer = {storage_.index_dir,
                             [&](const v1::Source& source) { return storage_.files.Open(source); },
                             [&](int64_t, int64_t) { return !storage_.stopping; }};
    PTC_RETURN_IF_ERROR(indexer.Rebuild(sources_));
    index = IndexFile::Open(path);
  }
  PTC_ASSIGN_OR_RETURN(index_, index);
  return index_;
}

absl::Status Corpus::Read(std::vector<SourceRead> reads) {
  std::ranges::sort(reads, {},
                    [](const SourceRead& read) { return std::pair(read.file, read.offset); });
  for (auto begin = reads.begin(); begin != reads.end();) {
    const auto end = std::ranges::upper_bound(reads, begin->file, {}, &SourceRead::file);
    PTC_RETURN_IF_ERROR(storage_.files.Read(sources_.files(begin->file),
                                            absl::MakeConstSpan(&*begin, end - begin)));
    begin = end;
  }
  return absl::OkStatus();
}

InputPtr Corpus::Open(int file) { return std::make_shared<CorpusInput>(*this, file); }

}  // namespace ptc::dataset
