#include "daemon/catalog/etcd_compactor.h"

#include "tests/daemon/catalog/catalog_calls.h"
#include "tests/daemon/catalog/etcd_cluster.h"

namespace ptc {
namespace {

class EtcdCompactorTest : public ::testing::Test {
 protected:
  EtcdCompactorTest() {
    for (int i = 0; i < 3; ++i) Put(*catalog_, "a", absl::StrCat(i));
  }

  bool HasHistory() { return catalog_->Watch("", 1, kLong).ok(); }

  EtcdCluster etcd_{1};
  std::unique_ptr<Catalog> catalog_ = Catalog::Open(etcd_.url()).value();
  EtcdClient client_{etcd_.endpoints()};
  EtcdCompactor compactor_{client_, "/ptcd/", /*limit_bytes=*/1};
};

TEST_F(EtcdCompactorTest, DropsOnlyHistoryAndOnlyBeyondTheLimit) {
  EXPECT_FALSE(EtcdCompactor(client_, "/ptcd/").CompactIfDue().value());
  EXPECT_TRUE(HasHistory());
  EXPECT_TRUE(compactor_.CompactIfDue().value());
  EXPECT_FALSE(HasHistory());
  EXPECT_EQ(catalog_->Get("a").value()->value, "2");
}

TEST_F(EtcdCompactorTest, LeavesAnEtcdThatAnotherProgramUses) {
  for (const char* key : {"/other", "/ptcd", "/ptcd0", "/registry/pods"}) {
    etcdserverpb::TxnRequest put;
    put.add_success()->mutable_put()->set_key(key);
    ASSERT_OK(client_.Txn(put));
    EXPECT_FALSE(compactor_.CompactIfDue().value()) << key;
    etcdserverpb::TxnRequest deletion;
    deletion.add_success()->mutable_delete_range()->set_key(key);
    ASSERT_OK(client_.Txn(deletion));
  }
  EXPECT_TRUE(HasHistory());
}

}  // namespace
}  // namespace ptc
