// Reads one JSON request {"source", "variables", "now", "steps"?} per line and writes one response per line: {"error"},
// or {"text", "plain"}, where "plain" lists the untrusted byte ranges.

#include <iostream>

#include "base/error.h"
#include "jinja/from_json.h"
#include "jinja/printing.h"
#include "jinja/template.h"

namespace runnel::jinja {
namespace {

Value handle_request(const Value& request) {
    try {
        Limits limits;
        if (const Value* steps = request.find("steps")) limits.max_steps = steps->get_integer();
        const Template program(request.find("source")->get_text().view());
        const Text text =
            program.render(request.find("variables")->get_entries(), request.find("now")->get_integer(), limits);
        Items untrusted;
        for (const ByteRange& range : text.get_untrusted_ranges())
            untrusted.push_back(Value::make_sequence({range.begin, range.end}));
        return Value::make_mapping({{"text", text}, {"plain", Value::make_sequence(std::move(untrusted))}});
    } catch (const Error& error) {
        return Value::make_mapping({{"error", Text(error.what())}});
    }
}

}  // namespace
}  // namespace runnel::jinja

int main() try {
    using namespace runnel::jinja;
    for (std::string line; std::getline(std::cin, line);) {
        std::cout << to_json(handle_request(from_json_text(line, "the request"))).view() << '\n' << std::flush;
    }
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
