#pragma once

#include "hub/cache.h"
#include "hub/remote.h"

namespace runnel::hub {

/// Downloads the blob of `file` into `cache` while holding its lock, resuming a partial download. The blob gets its
/// final name only after its checksum is verified.
void download_blob(Remote& remote, const RemoteFile& file, const Cache& cache, const Settings& settings);

}  // namespace runnel::hub
