// Measures the dataset mount: reads beside pread of the source, and cost against the sample count.
//
//   dataset_bench read [MIB]            of records, 1024 by default
//   dataset_bench scale [MILLIONS...]   of samples, 0.001 1 10 100 by default
#include <fcntl.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <fstream>

#include "absl/functional/function_ref.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "daemon/dataset/buffer_pool.h"
#include "fuse/mount.h"
#include "proto/unique_fd.h"
#include "ptc/status.h"
#include "tests/daemon/dataset/test_node.h"

namespace ptc {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kReadBytes = 1 << 20;
constexpr int kRounds = 7;

absl::StatusOr<double> Seconds(absl::FunctionRef<absl::Status()> work) {
  const absl::Time start = absl::Now();
  PTC_RETURN_IF_ERROR(work());
  return absl::ToDoubleSeconds(absl::Now() - start);
}

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

// Lines of `record_bytes`, so that the file is also one of fixed-size records.
void WriteRecords(const fs::path& path, int64_t records, int64_t record_bytes) {
  std::string block(kReadBytes, '\n');
  for (int64_t i = 0; i < kReadBytes; ++i) {
    if ((i + 1) % record_bytes != 0) block[i] = static_cast<char>('a' + i % 23);
  }
  std::ofstream file(path, std::ios::binary);
  for (int64_t left = records * record_bytes; left > 0; left -= kReadBytes) {
    file.write(block.data(), std::min(left, kReadBytes));
  }
  file.close();
  // Write-back would otherwise compete with what is measured.
  fdatasync(UniqueFd(open(path.c_str(), O_RDONLY)).get());
}

absl::Status ReadSource(const fs::path& path, const std::vector<int64_t>& ids, int64_t record_bytes,
                        std::string& buffer) {
  const UniqueFd file(open(path.c_str(), O_RDONLY));
  int64_t at = 0;
  for (const int64_t id : ids) {
    if (pread(file.get(), &buffer[at], record_bytes, id * record_bytes) != record_bytes) {
      return absl::DataLossError("cannot read the source");
    }
    at = (at + record_bytes) % kReadBytes;
  }
  return absl::OkStatus();
}

absl::Status ReadParts(const fs::path& folder, const std::string& extension, int64_t bytes,
                       std::string& buffer) {
  for (const fs::path& part : PartsIn(folder, extension)) {
    const UniqueFd file(open(part.c_str(), O_RDONLY));
    for (ssize_t count = 0; (count = read(file.get(), buffer.data(), kReadBytes)) > 0;) {
      bytes -= count;
    }
  }
  return bytes == 0 ? absl::OkStatus() : absl::DataLossError("the parts have the wrong size");
}

// Answers every read with the same bytes, which leaves only what FUSE itself costs.
class NullReader : public fuse::Reader {
 public:
  explicit NullReader(std::shared_ptr<char> buffer) : buffer_(std::move(buffer)) {}

  absl::StatusOr<fuse::Loans> Lend(int64_t, int64_t size) override {
    return fuse::Loans{{{buffer_.get(), static_cast<size_t>(size)}, buffer_}};
  }
  absl::Status Read(int64_t, absl::Span<char>) override {
    return absl::InternalError("every read is lent");
  }

 private:
  std::shared_ptr<char> buffer_;
};

absl::StatusOr<double> NullServerSeconds(int64_t bytes, std::string& buffer) {
  dataset::BufferPool pool;
  const std::shared_ptr<char> reply = pool.Take();
  std::fill_n(reply.get(), dataset::BufferPool::kBufferBytes, 'x');
  const fuse::File file = {bytes, [&] { return std::make_unique<NullReader>(reply); }};
  const TempDir folder;
  PTC_ASSIGN_OR_RETURN(
      const auto mount,
      fuse::Mount::Start(folder.path(), fuse::DirectoryOf({{"null.txt", {file}}})));
  return Seconds([&] { return ReadParts(folder.path(), ".txt", bytes, buffer); });
}

absl::Status MeasureReads(int64_t total_bytes, int64_t record_bytes, bool indexed) {
  TestNode node;
  PTC_RETURN_IF_ERROR(node.Start());
  const fs::path source = node.data() / "records.txt";
  WriteRecords(source, total_bytes / record_bytes, record_bytes);
  v1::DatasetOptions options;
  options.set_global_batch(8);
  if (!indexed) options.set_record_bytes(record_bytes);
  PTC_ASSIGN_OR_RETURN(const v1::Dataset dataset, node.Add("d", options));
  const fs::path folder = node.Mounted("d/current/dp-0");
  const std::vector<int64_t> ids = IdsIn(folder);

  std::string buffer(kReadBytes, '\0');
  std::vector<double> direct, mounted, null, ratios, ceilings;
  for (int round = 0; round < kRounds; ++round) {
    // A new mount has nothing cached, so each round is a first pass.
    PTC_RETURN_IF_ERROR(node.Start());
    PTC_ASSIGN_OR_RETURN(direct.emplace_back(),
                         Seconds([&] { return ReadSource(source, ids, record_bytes, buffer); }));
    PTC_ASSIGN_OR_RETURN(mounted.emplace_back(),
                         Seconds([&] { return ReadParts(folder, ".txt", total_bytes, buffer); }));
    PTC_ASSIGN_OR_RETURN(null.emplace_back(), NullServerSeconds(total_bytes, buffer));
    ratios.push_back(direct.back() / mounted.back());
    ceilings.push_back(direct.back() / null.back());
  }
  absl::PrintF("%4d KiB  %-6s  %10.2f  %10.2f  %5.2f (%.2f to %.2f)  %9.2f  %10.2f\n",
               record_bytes >> 10, dataset.options().format(), total_bytes / Median(direct) / 1e9,
               total_bytes / Median(mounted) / 1e9, Median(ratios), std::ranges::min(ratios),
               std::ranges::max(ratios), total_bytes / Median(null) / 1e9, Median(ceilings));
  return absl::OkStatus();
}

double PeakMib() {
  std::ifstream status("/proc/self/status");
  double kib = 0;
  for (std::string word; status >> word;) {
    if (word == "VmHWM:") status >> kib;
  }
  return kib / 1024;
}

absl::Status MeasureScale(int64_t samples) {
  TestNode node;
  PTC_RETURN_IF_ERROR(node.Start());
  WriteRecords(node.data() / "lines.txt", samples, 8);
  v1::DatasetOptions options;
  options.set_global_batch(500);
  // Small datasets get more epochs, so that the first part is equally long for all.
  options.set_epochs(std::max<int64_t>(1, 1'000'000 / samples));
  const auto add = [&](const char* name) {
    return Seconds([&] { return node.Add(name, options).status(); });
  };
  PTC_ASSIGN_OR_RETURN(const double index, add("d"));
  PTC_ASSIGN_OR_RETURN(const double reuse, add("again"));

  std::vector<double> times, second_times;
  for (int step = 0; step < kRounds; ++step) {
    PTC_ASSIGN_OR_RETURN(times.emplace_back(), Seconds([&] {
                           node.jobs().AddGeneration(2 + step, step);
                           const fs::path part =
                               node.Mounted(absl::StrFormat("d/current/dp-1/step-%08d.txt", step));
                           return std::ifstream(part).get() != EOF
                                      ? absl::OkStatus()
                                      : absl::DataLossError("cannot read the first part");
                         }));
    // Each part has three files, and a listing is in order.
    const fs::path second = *std::next(fs::directory_iterator(node.Mounted("d/current/dp-1")), 5);
    // The rest of the wait for a reader who takes no time over the first part.
    PTC_ASSIGN_OR_RETURN(second_times.emplace_back(), Seconds([&] {
                           return fs::file_size(second) > 0
                                      ? absl::OkStatus()
                                      : absl::DataLossError("the second part is empty");
                         }));
  }
  absl::PrintF("%10d  %7.2f  %8.1f  %15.1f  %14.1f  %8.1f\n", samples, index, reuse * 1e3,
               Median(times) * 1e3, Median(second_times) * 1e3, PeakMib());
  return absl::OkStatus();
}

absl::Status Run(const std::vector<std::string>& arguments) {
  absl::Status usage =
      absl::InvalidArgumentError("usage: dataset_bench read [MIB] | scale [MILLIONS...]");
  if (arguments.empty()) return usage;
  std::vector<double> sizes;
  for (size_t i = 1; i < arguments.size(); ++i) {
    if (!absl::SimpleAtod(arguments[i], &sizes.emplace_back()) || sizes.back() < 1e-3) return usage;
  }
  if (arguments[0] == "read") {
    const int64_t mib = sizes.empty() ? 1024 : std::max<int64_t>(std::llround(sizes[0]), 1);
    absl::PrintF(
        "  record  format  pread GB/s  mount GB/s  ratio, median of %d    null GB/s  null ratio\n",
        kRounds);
    for (const int64_t record_bytes : {4 << 10, 128 << 10}) {
      for (const bool indexed : {false, true}) {
        PTC_RETURN_IF_ERROR(MeasureReads(mib << 20, record_bytes, indexed));
      }
    }
    return absl::OkStatus();
  }
  if (arguments[0] != "scale") return usage;
  if (sizes.empty()) sizes = {0.001, 1, 10, 100};
  absl::PrintF("   samples  index s  reuse ms  re-partition ms  second part ms  peak MiB\n");
  for (const double millions : sizes)
    PTC_RETURN_IF_ERROR(MeasureScale(std::llround(millions * 1e6)));
  return absl::OkStatus();
}

}  // namespace
}  // namespace ptc

int main(int argc, char** argv) {
  const absl::Status status = ptc::Run({argv + 1, argv + argc});
  if (!status.ok()) absl::FPrintF(stderr, "%s\n", status.message());
  return status.ok() ? 0 : 1;
}
