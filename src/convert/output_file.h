#pragma once

#include "base/os/file.h"

namespace runnel {

/// A file that appears at its path only after commit().
class OutputFile : private os::File {
public:
    /// Throws Error if `path` exists, unless `overwrite` is set and `path` is a regular file.
    OutputFile(const std::filesystem::path& path, bool overwrite);

    /// Allocates `size` zeroed bytes, so that a full disk is reported before the conversion starts.
    void reserve(uint64_t size);
    using File::flush;
    using File::write;
    void commit();

private:
    bool overwrite_;
};

}  // namespace runnel
