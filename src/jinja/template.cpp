#include "jinja/template.h"

#include "base/error.h"
#include "base/utf8.h"
#include "jinja/interpreter.h"
#include "jinja/parser.h"

namespace runnel::jinja {

Template::Template(std::string_view source) {
    int line = 1;
    try {
        if (source.size() > max_source_bytes) throw_error("the template is longer than {} bytes", max_source_bytes);
        if (!utf8::is_valid(source)) throw_error("the template is not UTF-8");
        program_ = std::make_shared<const Block>(parse_template(source, line));
    } catch (const Error& error) {
        throw_error("line {}: {}", line, error.what());
    }
}

Text Template::render(const Entries& variables, std::time_t now, const Limits& limits) const {
    int line = 1;
    try {
        const Budget budget(limits);
        return interpret(*program_, variables, now, line);
    } catch (const Error& error) {
        throw_error("line {}: {}", line, error.what());
    }
}

}  // namespace runnel::jinja
