#include "daemon/cluster/catalog_check.h"

#include <utility>

#include "absl/time/time.h"
#include "ptc/status.h"

namespace ptc {
namespace {

constexpr absl::Duration kRetryPause = absl::Seconds(1);
constexpr absl::Duration kRefreshTime = absl::Seconds(2);

// A lease without keys is a real write, but makes no revision and wakes no watcher.
absl::Status TryWrite(Catalog& catalog) {
  PTC_ASSIGN_OR_RETURN(const Catalog::LeaseId lease, catalog.GrantLease(absl::Seconds(2)));
  return catalog.RevokeLease(lease);
}

}  // namespace

CatalogCheck::CatalogCheck(Catalog& catalog, const Membership& membership)
    : catalog_(catalog), membership_(membership), thread_(&CatalogCheck::Run, this) {}

CatalogCheck::~CatalogCheck() {
  {
    MutexLock lock(&mutex_);
    closing_ = true;
  }
  thread_.Join();
}

CatalogCheck::Result CatalogCheck::last() const {
  MutexLock lock(&mutex_);
  return last_;
}

void CatalogCheck::Request(absl::Duration max_age) {
  MutexLock lock(&mutex_);
  const auto now = Now();
  if (requested_ > 0 && now - requested_at_ < max_age) return;
  requested_at_ = now;
  ++requested_;
}

void CatalogCheck::Refresh(absl::Duration max_age) {
  Request(max_age);
  MutexLock lock(&mutex_);
  const auto known = [this, request = requested_] { return answered_ >= request || !last_.ok(); };
  mutex_.Await(known, kRefreshTime);
}

void CatalogCheck::NoteFailedRead(const absl::Status& failure) {
  MutexLock lock(&mutex_);
  if (last_.read.ok()) last_ = {.read = failure};
}

CatalogCheck::Result CatalogCheck::Check() const {
  Result result;
  // Twice, since the first write may have failed because the catalog went away just then.
  for (int attempt = 0; attempt < 2; ++attempt) {
    result = {.read = membership_.CheckSameCluster()};
    if (result.read.ok()) result.write = TryWrite(catalog_);
    if (result.write.ok()) break;
  }
  return result;
}

void CatalogCheck::Run() {
  while (true) {
    int64_t request = 0;
    {
      MutexLock lock(&mutex_);
      const auto due = [this] { return closing_ || requested_ > answered_ || !last_.ok(); };
      mutex_.Await(due);
      if (!last_.ok()) mutex_.Await([&] { return closing_; }, kRetryPause);
      if (closing_) return;
      request = requested_;
    }
    Result result = Check();
    MutexLock lock(&mutex_);
    last_ = std::move(result);
    answered_ = request;
  }
}

}  // namespace ptc
