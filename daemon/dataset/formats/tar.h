// WebDataset shards: ustar, GNU and pax archives in which adjacent files with one key are a sample.
//
// Archivers know nothing of samples. An archive is refused if they have left it so that a reader
// would get parts of samples, or samples that are none.
//
// Shuffling can bring two samples with the same key together, which a reader would join. A part
// then puts "./" before the names of the second, and changes nothing else.
#pragma once

#include <string_view>

#include "daemon/dataset/format.h"

namespace ptc::dataset {

const Format& TarFormat();

bool LooksLikeTar(std::string_view head);

}  // namespace ptc::dataset
