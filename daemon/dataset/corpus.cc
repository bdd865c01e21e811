#include "daemon/dataset/corpus.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "daemon/dataset/survey.h"
#include "ptc/status.h"

namespace ptc::dataset {
namespace {

// A small index is ready by then. A large one is built while a peer answers in its place.
constexpr absl::Duration kFirstPatience = absl::Milliseconds(20);
constexpr absl::Duration kLaterPatience = absl::Seconds(1);

absl::Status Nowhere(const absl::Status& here, const absl::Status& elsewhere) {
  return {here.code(),
          absl::StrFormat("%s (and from other nodes: %s)", here.message(), elsewhere.message())};
}

absl::Span<const SourceRead> OfFirstFile(absl::Span<const SourceRead> sorted) {
  const auto end = std::ranges::upper_bound(sorted, sorted.front().file, {}, &SourceRead::file);
  return sorted.first(end - sorted.begin());
}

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
                                                       v1::DatasetReadRequest name,
                                                       const Storage& storage) {
  v1::Sources parsed;
  if (!parsed.ParseFromString(sources)) return absl::DataLossError("the source list is damaged");
  if (parsed.version() != kSourcesVersion) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the source list has version %d, which needs a newer ptcd", parsed.version()));
  }
  PTC_ASSIGN_OR_RETURN(const Format* format, FindFormat(parsed.format()));
  return std::shared_ptr<Corpus>(new Corpus(std::move(parsed), *format, std::move(name), storage));
}

Corpus::Corpus(v1::Sources sources, const Format& format, v1::DatasetReadRequest name,
               const Storage& storage)
    : sources_(std::move(sources)),
      format_(format),
      storage_(storage),
      index_(sources_, storage.files, storage.index_dir),
      peers_(storage.peers, std::move(name), storage.stopping) {
  for (const v1::Source& source : sources_.files()) {
    first_sample_.push_back(first_sample_.back() + source.samples());
    first_entry_.push_back(first_entry_.back() + (source.has_scanned() ? source.samples() : 0));
  }
}

absl::StatusOr<std::vector<Sample>> Corpus::Locate(absl::Span<const int64_t> numbers) {
  for (absl::Duration patience = kFirstPatience; !storage_.stopping; patience = kLaterPatience) {
    auto here = LocateHere(numbers, patience);
    if (here.ok() && *here) return **std::move(here);
    auto elsewhere = peers_.Locate(numbers);
    if (elsewhere.ok() && *elsewhere) return **std::move(elsewhere);
    if (!here.ok() && !elsewhere.ok()) return Nowhere(here.status(), elsewhere.status());
  }
  return absl::CancelledError("the daemon is stopping");
}

absl::StatusOr<std::optional<std::vector<Sample>>> Corpus::LocateHere(
    absl::Span<const int64_t> numbers, absl::Duration patience) {
  if (first_entry_.back() == 0) return LocateIn(nullptr, numbers);
  absl::StatusOr<std::vector<Sample>> samples;
  for (int attempt = 0; attempt < 2; ++attempt) {
    PTC_ASSIGN_OR_RETURN(const std::shared_ptr<const IndexFile> index, index_.Get(patience));
    if (index == nullptr) return std::nullopt;
    samples = LocateIn(index.get(), numbers);
    if (!absl::IsDataLoss(samples.status())) break;
    index_.Discard(*index);
  }
  return samples;
}

absl::StatusOr<std::vector<Sample>> Corpus::LocateIn(const IndexFile* index,
                                                     absl::Span<const int64_t> numbers) const {
  std::vector<Sample> samples;
  samples.reserve(numbers.size());  // The queries point into it.
  std::vector<IndexFile::Query> queries;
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
      queries.push_back({first_entry_[sample.file] + within, &sample});
    }
  }
  if (index != nullptr) PTC_RETURN_IF_ERROR(index->Find(std::move(queries)));
  return samples;
}

absl::Status Corpus::Read(std::vector<SourceRead> reads, bool* all_here) {
  absl::Status here = ReadWhatIsHere(reads);
  if (all_here != nullptr) *all_here = here.ok();
  if (here.ok()) return here;
  const absl::Status elsewhere = peers_.Read(std::move(reads));
  return elsewhere.ok() ? elsewhere : Nowhere(here, elsewhere);
}

absl::Status Corpus::ReadHere(std::vector<SourceRead> reads) { return ReadWhatIsHere(reads); }

absl::Status Corpus::ReadWhatIsHere(std::vector<SourceRead>& reads) {
  std::ranges::sort(reads, {},
                    [](const SourceRead& read) { return std::pair(read.file, read.offset); });
  absl::Status failure;
  std::vector<SourceRead> failed;
  int waits = 0;
  for (absl::Span<const SourceRead> rest = reads; !rest.empty();) {
    const absl::Span<const SourceRead> own = OfFirstFile(rest);
    const auto on_wait = [&] {
      if (++waits != WaitsWhenCold(std::ssize(reads))) return;
      for (auto later = rest; !later.empty(); later.remove_prefix(OfFirstFile(later).size())) {
        storage_.files.Announce(sources_.files(later.front().file), OfFirstFile(later));
      }
    };
    const absl::Status status = storage_.files.Read(sources_.files(own.front().file), own, on_wait);
    if (!status.ok()) failed.insert(failed.end(), own.begin(), own.end());
    failure.Update(status);
    rest.remove_prefix(own.size());
  }
  reads = std::move(failed);
  return failure;
}

InputPtr Corpus::Open(int file) { return std::make_shared<CorpusInput>(*this, file); }

}  // namespace ptc::dataset
