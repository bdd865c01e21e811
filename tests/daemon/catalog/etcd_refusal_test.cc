// The etcd back end when a member that it can reach refuses to serve.
#include <atomic>
#include <memory>
#include <string>
#include <utility>

#include "etcd/etcd.grpc.pb.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "tests/daemon/catalog/catalog_calls.h"

namespace ptc {
namespace {

namespace etcd = etcdserverpb;

// Takes every commit until it is told to refuse.
class FakeMember final : public etcd::KV::Service {
 public:
  // Members may share a port. The kernel then gives each connection to any of them.
  explicit FakeMember(grpc::Status refusal, int port = 0) : refusal_(std::move(refusal)) {
    server_ = grpc::ServerBuilder()
                  .AddListeningPort(absl::StrCat("127.0.0.1:", port),
                                    grpc::InsecureServerCredentials(), &port_)
                  .RegisterService(this)
                  .BuildAndStart();
  }

  grpc::Status Txn(grpc::ServerContext* /*context*/, const etcd::TxnRequest* /*request*/,
                   etcd::TxnResponse* response) override {
    if (refusing_) return refusal_;
    response->set_succeeded(true);
    response->mutable_header()->set_revision(++commits_);
    return grpc::Status::OK;
  }

  void Refuse() { refusing_ = true; }
  int port() const { return port_; }
  std::string endpoint() const { return absl::StrCat("127.0.0.1:", port_); }
  int commits() const { return commits_; }

 private:
  const grpc::Status refusal_;
  std::atomic<bool> refusing_ = false;
  std::atomic<int> commits_ = 0;
  int port_ = 0;
  std::unique_ptr<grpc::Server> server_;
};

class EtcdLearnerTest : public ::testing::TestWithParam<grpc::StatusCode> {};

INSTANTIATE_TEST_SUITE_P(OldAndNewEtcd, EtcdLearnerTest,
                         ::testing::Values(grpc::UNAVAILABLE, grpc::FAILED_PRECONDITION));

TEST_P(EtcdLearnerTest, ACommitPassesOverALearner) {
  const grpc::Status refusal(GetParam(), "etcdserver: rpc not supported for learner");
  FakeMember learner(refusal);
  FakeMember voter(refusal);
  learner.Refuse();
  ASSERT_OK_AND_ASSIGN(const auto catalog,
                       Catalog::Open("etcd://" + learner.endpoint() + "," + voter.endpoint()));
  EXPECT_OK(catalog->Commit({.puts = {{"a", ""}}}));
  EXPECT_EQ(voter.commits(), 1);
}

TEST(EtcdRefusalTest, ACommitThatMayHaveBeenTakenIsNotSentAgain) {
  const grpc::Status timeout(grpc::UNAVAILABLE, "etcdserver: request timed out");
  FakeMember slow(timeout);
  FakeMember other(timeout);
  slow.Refuse();
  ASSERT_OK_AND_ASSIGN(const auto catalog,
                       Catalog::Open("etcd://" + slow.endpoint() + "," + other.endpoint()));
  EXPECT_THAT(catalog->Commit({.puts = {{"a", ""}}}),
              FailsWith(absl::StatusCode::kUnavailable, "timed out"));
  EXPECT_EQ(other.commits(), 0);
}

TEST(EtcdRefusalTest, LeavesACutOffMemberBehindALoadBalancer) {
  const grpc::Status no_leader(grpc::UNAVAILABLE, "etcdserver: no leader");
  FakeMember first(no_leader);
  FakeMember second(no_leader, first.port());
  ASSERT_OK_AND_ASSIGN(const auto catalog, Catalog::Open("etcd://" + first.endpoint()));
  Put(*catalog, "a");
  (first.commits() == 1 ? first : second).Refuse();

  // Each new connection reaches the other member by chance, and a call makes about ten.
  constexpr int kCalls = 4;
  for (int call = 0; call < kCalls && !catalog->Commit({.puts = {{"b", ""}}}).ok();) ++call;
  EXPECT_EQ(first.commits(), 1);
  EXPECT_EQ(second.commits(), 1);
}

}  // namespace
}  // namespace ptc
