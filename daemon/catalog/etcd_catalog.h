#pragma once

#include <memory>
#include <string>
#include <vector>

#include "daemon/catalog/catalog.h"

namespace ptc {

// A catalog in the etcd cluster whose members are at `endpoints`, each HOST:PORT. Its keys lie
// under "/ptcd/". Connects on first use. It compacts etcd's history, unless other programs
// have keys there too.
absl::StatusOr<std::unique_ptr<Catalog>> OpenEtcdCatalog(const std::vector<std::string>& endpoints,
                                                         const std::string& tls_dir = "");

}  // namespace ptc
