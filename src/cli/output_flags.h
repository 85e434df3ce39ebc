#pragma once

#include <functional>

#include "convert/convert.h"
#include "frontend/flags.h"

namespace runnel {

/// The flags that `convert` and `quantize` share.
class OutputFlags {
public:
    /// `output` receives --force, --threads and --imatrix during flags.parse().
    OutputFlags(Flags& flags, OutputOptions& output);
    OutputFlags(const OutputFlags&) = delete;
    OutputFlags& operator=(const OutputFlags&) = delete;

    /// Adds the calibration flags to `options`, calls `write` with a progress bar, and prints the returned paths.
    /// SIGINT or SIGTERM aborts the write. Returns the exit status.
    int write_with_progress(const std::string& label, OutputOptions options,
                            const std::function<Paths(const OutputOptions&)>& write) const;

private:
    std::optional<std::filesystem::path> calibration_path_;
    int max_calibration_tokens_ = 65'536;
};

}  // namespace runnel
