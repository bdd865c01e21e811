#include "daemon/job/job_view.h"

#include "absl/time/clock.h"
#include "ptc/status.h"

namespace ptc {

absl::Status Patience::Check(const std::string& what) const {
  if (abandoned()) return absl::CancelledError("the caller left while waiting for " + what);
  if (absl::Now() >= deadline) return absl::DeadlineExceededError("timed out waiting for " + what);
  return absl::OkStatus();
}

JobView::JobView(JobCatalog& catalog, JobCatalog::Stored stored)
    : catalog_(catalog),
      record_(std::make_shared<v1::JobRecord>(std::move(stored.record))),
      revision_(stored.revision) {}

JobView::Record JobView::record() const {
  absl::MutexLock lock(&mutex_);
  return record_;
}

bool JobView::deleted() const {
  absl::MutexLock lock(&mutex_);
  return deleted_;
}

void JobView::Set(JobCatalog::Stored stored,
                  absl::FunctionRef<void(const v1::JobRecord&)> before_publishing) {
  absl::MutexLock lock(&mutex_);
  if (deleted_ || stored.revision <= revision_) return;
  before_publishing(stored.record);
  record_ = std::make_shared<v1::JobRecord>(std::move(stored.record));
  revision_ = stored.revision;
}

void JobView::SetDeleted() {
  absl::MutexLock lock(&mutex_);
  deleted_ = true;
}

void JobView::WhileUnchanged(absl::FunctionRef<void(const v1::JobRecord*)> use) const {
  absl::MutexLock lock(&mutex_);
  use(deleted_ ? nullptr : record_.get());
}

void JobView::AwaitChange(const Record& seen, absl::Duration timeout) const {
  absl::MutexLock lock(&mutex_);
  const auto changed = [&] { return deleted_ || record_ != seen; };
  mutex_.AwaitWithTimeout(absl::Condition(&changed), timeout);
}

absl::Status JobView::Await(
    const Patience& patience, const std::string& what,
    absl::FunctionRef<std::optional<absl::Status>(const v1::JobRecord&)> check) const {
  while (true) {
    const Record seen = record();
    if (deleted()) return absl::AbortedError("job '" + seen->name() + "' has been deleted");
    if (std::optional<absl::Status> result = check(*seen)) return *std::move(result);
    PTC_RETURN_IF_ERROR(patience.Check(what));
    AwaitChange(seen, absl::Milliseconds(20));
  }
}

absl::StatusOr<Spec> JobView::spec() const {
  {
    absl::MutexLock lock(&mutex_);
    if (spec_) return *spec_;
  }
  const Record job = record();
  PTC_ASSIGN_OR_RETURN(const std::string text, catalog_.GetBlob(job->uid(), job->spec_hash()));
  PTC_ASSIGN_OR_RETURN(Spec spec, ParseSpec(text));
  absl::MutexLock lock(&mutex_);
  spec_ = spec;
  return spec;
}

absl::StatusOr<std::shared_ptr<const Manifest>> JobView::manifest(
    const v1::SnapshotRecord& snapshot) const {
  constexpr size_t kCached = 3;
  const std::string& hash = snapshot.manifest_hash();
  {
    absl::MutexLock lock(&mutex_);
    for (const auto& [known, manifest] : manifests_) {
      if (known == hash) return manifest;
    }
  }
  PTC_ASSIGN_OR_RETURN(const std::string text, catalog_.GetBlob(record()->uid(), hash));
  PTC_ASSIGN_OR_RETURN(Manifest parsed, Manifest::Parse(text));
  auto manifest = std::make_shared<const Manifest>(std::move(parsed));
  absl::MutexLock lock(&mutex_);
  manifests_.emplace_back(hash, manifest);
  if (manifests_.size() > kCached) manifests_.pop_front();
  return manifest;
}

}  // namespace ptc
