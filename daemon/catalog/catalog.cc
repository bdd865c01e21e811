#include "daemon/catalog/catalog.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "daemon/catalog/etcd_catalog.h"
#include "daemon/catalog/sqlite_catalog.h"

namespace ptc {

absl::StatusOr<std::unique_ptr<Catalog>> Catalog::Open(const std::string& url,
                                                       const std::string& tls_dir) {
  absl::string_view rest = url;
  if (absl::ConsumePrefix(&rest, "sqlite:") && !rest.empty()) {
    return OpenSqliteCatalog(std::string(rest));
  }
  if (absl::ConsumePrefix(&rest, "etcd://"))
    return OpenEtcdCatalog(absl::StrSplit(rest, ','), tls_dir);
  return absl::InvalidArgumentError(
      absl::StrCat("the catalog '", url, "' is neither sqlite:PATH nor etcd://HOST:PORT,..."));
}

}  // namespace ptc
