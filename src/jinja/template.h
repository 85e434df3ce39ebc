#pragma once

#include <ctime>
#include <memory>
#include <string_view>
#include <vector>

#include "jinja/budget.h"
#include "jinja/value.h"

namespace runnel::jinja {

struct Statement;

/// A Jinja template, rendered like Jinja2 in the sandbox that transformers uses for chat templates. It is immutable and
/// thread-safe. Every Error message starts with the line number.
class Template {
public:
    explicit Template(std::string_view source);

    /// The keys of `variables` must be strings. `now` is the time that `strftime_now` formats.
    Text render(const Entries& variables, std::time_t now, const Limits& limits = {}) const;

private:
    std::shared_ptr<const std::vector<Statement>> program_;
};

}  // namespace runnel::jinja
