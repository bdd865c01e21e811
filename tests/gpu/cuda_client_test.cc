// The C++ library with CUDA memory, against a real daemon. It runs on the CUDA driver that the
// loader finds: the real one, or its double.
#include <dlfcn.h>

#include <future>
#include <numeric>

#include "client/cpp/job.h"
#include "gpu/cuda_driver.h"
#include "tests/client/test_cluster.h"
#include "tests/status_matchers.h"

namespace ptc::client {
namespace {

using ::absl::StatusCode;
using Values = std::vector<int32_t>;

// What only tests call.
struct Extras : gpu::SharedLibrary {
  Extras() : SharedLibrary(gpu::CudaDriver::kFile) {}
  PTC_LIBRARY_FUNCTION(cuLaunchHostFunc);
};

Values Count(size_t size, int32_t first) {
  Values values(size);
  std::iota(values.begin(), values.end(), first);
  return values;
}

Array Bare(const std::string& name, int64_t size) {
  return {.name = name, .dtype = DType::kI32, .shape = {size}};
}

class CudaClientTest : public testing::Test {
 protected:
  void SetUp() override {
    const auto driver = gpu::CudaDriver::Get();
    if (!driver.ok() || (*driver)->cuInit(0) != CUDA_SUCCESS) {
      ASSERT_EQ(std::getenv("PTC_EXPECT_GPU"), nullptr) << driver.status();
      GTEST_SKIP() << "no GPU";
    }
    cuda = *driver;
    CUcontext context = nullptr;
    ASSERT_OK(PTC_CALL(*cuda, cuDevicePrimaryCtxRetain, &context, 0));
    ASSERT_OK(PTC_CALL(*cuda, cuCtxPushCurrent, context));
    ASSERT_OK(PTC_CALL(*cuda, cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING));
    cluster.emplace(1);
  }

  static CUdeviceptr Address(std::span<std::byte> bytes) {
    return reinterpret_cast<CUdeviceptr>(bytes.data());
  }

  std::span<std::byte> OnDevice(const Values& values) {
    CUdeviceptr address = 0;
    const size_t size_bytes = 4 * values.size();
    EXPECT_OK(PTC_CALL(*cuda, cuMemAlloc, &address, size_bytes));
    EXPECT_OK(PTC_CALL(*cuda, cuMemcpyHtoDAsync, address, values.data(), size_bytes, stream));
    EXPECT_OK(PTC_CALL(*cuda, cuStreamSynchronize, stream));
    return {reinterpret_cast<std::byte*>(address), size_bytes};  // NOLINT(*-no-int-to-ptr)
  }

  Values OnHost(std::span<std::byte> bytes) {
    Values values(bytes.size() / 4);
    EXPECT_OK(
        PTC_CALL(*cuda, cuMemcpyDtoHAsync, values.data(), Address(bytes), bytes.size(), stream));
    EXPECT_OK(PTC_CALL(*cuda, cuStreamSynchronize, stream));
    return values;
  }

  // Queues work that ends, some time later, by setting every byte.
  void FillLater(std::span<std::byte> bytes, uint8_t value) {
    const auto dawdle = [](void*) { absl::SleepFor(absl::Milliseconds(100)); };
    ASSERT_EQ(Extras().cuLaunchHostFunc(stream, dawdle, nullptr), CUDA_SUCCESS);
    ASSERT_OK(PTC_CALL(*cuda, cuMemsetD8Async, Address(bytes), value, bytes.size(), stream));
  }

  const gpu::CudaDriver* cuda = nullptr;
  CUstream stream = nullptr;
  std::optional<TestCluster> cluster;
};

TEST_F(CudaClientTest, CopiesComeAfterTheWorkThatIsQueued) {
  cluster->CreateJob("dp=1", "n0:0");
  Job job = cluster->Attach(0, 0);
  const auto weight = OnDevice(Values(1 << 18));
  for (int step = 1; step <= 3; ++step) {
    FillLater(weight, step);
    ASSERT_OK(job.Save(step, {{Bare("w", 1 << 18), weight, stream}}));
    ASSERT_OK(job.Wait(step));
    FillLater(weight, 0xff);
    ASSERT_OK(job.Load({{Bare("w", 1 << 18), weight, stream}}));
    EXPECT_EQ(OnHost(weight), Values(1 << 18, 0x01010101 * step));
  }
}

TEST_F(CudaClientTest, AThreadWithoutAContextMixesBothKindsOfMemory) {
  cluster->CreateJob("dp=1", "n0:0");
  Job job = cluster->Attach(0, 0);
  const auto device = OnDevice(Count(1000, 0));
  Values host = Count(1000, 5000);
  const auto host_bytes = std::as_writable_bytes(std::span(host));
  std::async(std::launch::async, [&] {
    ASSERT_OK(job.Save(1, {{Bare("a", 1000), device, nullptr},
                           {Bare("b", 1000), host_bytes},
                           {Bare("empty", 0), {}, nullptr}}));
    ASSERT_OK(job.Wait(1));
    ASSERT_OK(job.Load({{Bare("a", 1000), host_bytes}, {Bare("b", 1000), device, nullptr}}));
  }).get();
  EXPECT_EQ(host, Count(1000, 0));
  EXPECT_EQ(OnHost(device), Count(1000, 5000));
}

TEST_F(CudaClientTest, ABoxIsRecutAndPaddedOnItsWayToTheGpu) {
  cluster->CreateJob("dp=1", "n0:0");
  Job job = cluster->Attach(0, 0);
  Array array{.name = "w", .dtype = DType::kI32, .shape = {3, 4, 5}};
  ASSERT_OK(job.Save(1, {{array, OnDevice(Count(60, 0)), stream}}));
  ASSERT_OK(job.Wait(1));
  array.kind = Array::Kind::kStated;
  array.global_shape = std::exchange(array.shape, {2, 3, 3});
  array.boxes = {{{1, 2, 3}, {2, 2, 2}, {0, 0, 0}}};
  const auto target = OnDevice(Values(18, -1));
  ASSERT_OK(job.Load({{array, target, stream}}));
  EXPECT_EQ(OnHost(target), (Values{33, 34, 0, 38, 39, 0, 0, 0, 0, 53, 54, 0, 58, 59, 0, 0, 0, 0}));
}

TEST_F(CudaClientTest, PinnedBlocksStayRightAsTheStateShrinksAndGrows) {
  cluster->CreateJob("dp=1", "n0:0");
  Job job = cluster->Attach(0, 0);
  // Null on a real GPU.
  const auto pinned_bytes = reinterpret_cast<size_t (*)()>(
      dlsym(dlopen(gpu::CudaDriver::kFile, RTLD_NOW), "DoublePinnedBytes"));
  int step = 0;
  for (const int64_t size : {8, 8, 8, 5, 5, 5, 8, 8, 8, 12, 12, 1, 1, 1, 1, 1, 1, 1, 1, 1}) {
    const Values values = Count(size << 16, ++step);
    ASSERT_OK(job.Save(step, {{Bare("w", values.size()), OnDevice(values), stream}}));
    ASSERT_OK(job.Wait(step));
    Values loaded(values.size());
    ASSERT_OK(job.Load({{Bare("w", values.size()), std::as_writable_bytes(std::span(loaded))}}));
    ASSERT_TRUE(loaded == values) << step;
  }
  if (pinned_bytes == nullptr) return;
  EXPECT_THAT(pinned_bytes(), testing::AllOf(testing::Ge(1 << 18), testing::Le(8 << 18)));
  ASSERT_OK(job.Close());
  EXPECT_EQ(pinned_bytes(), 0);
}

TEST_F(CudaClientTest, MemoryOfTheWrongKindIsRefused) {
  cluster->CreateJob("dp=1", "n0:0");
  Job job = cluster->Attach(0, 0);
  const Values host(8);
  EXPECT_THAT(job.Save(1, {{Bare("w", 8), OnDevice(host)}}),
              FailsWith(StatusCode::kInvalidArgument, "'w': it is in CUDA memory"));
  EXPECT_THAT(job.Save(1, {{Bare("w", 8), std::as_bytes(std::span(host)), stream}}),
              FailsWith(StatusCode::kInvalidArgument, "not all in CUDA memory"));
  EXPECT_THAT(job.Load({{Bare("w", 8), OnDevice(host)}}),
              FailsWith(StatusCode::kInvalidArgument, "needs a cuda_stream"));
}

}  // namespace
}  // namespace ptc::client
