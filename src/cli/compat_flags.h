#pragma once

#include <string>
#include <vector>

#include "frontend/flags.h"

namespace runnel {

/// The llama-server flags that Runnel does not implement. Flags that cannot affect the output are ignored. The others
/// are rejected by name, unless their value disables the feature.
class CompatFlags {
public:
    /// Declare the command's own flags first, so that they take precedence over flags of the same name here.
    explicit CompatFlags(Flags& flags);

    /// Returns a log line that lists the ignored flags that were set, or "". Valid after parsing.
    std::string format_notice() const;
    /// Writes format_notice() to stderr unless it is empty.
    void log_notice() const;

private:
    std::vector<const Flag*> ignored_;
};

}  // namespace runnel
