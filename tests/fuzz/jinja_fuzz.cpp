// The input is a Jinja template. Its output must be valid UTF-8, with untrusted ranges that are sorted and in bounds.

#include "base/utf8.h"
#include "fuzz_target.h"
#include "jinja/from_json.h"
#include "jinja/template.h"

namespace runnel::fuzz {
namespace {

void fuzz_jinja(std::string_view source) {
    static const jinja::Value variables = jinja::from_json_text(
        R"({"n": 3, "text": "héllo 你好", "numbers": [3, 1, 4], "rows": [[1, 2], [3]], "huge": 100000000000000000000,
            "data": {"name": "a", "z": 1.5, "nested": {"list": [null, true]}}, "messages": [{"role": "user"}],
            "people": [{"name": "Cy", "age": 30, "pet": {"kind": "cat"}}, {"name": "bo", "age": 25}]})",
        "the variables");
    const jinja::Text text =
        jinja::Template(source).render(variables.get_entries(), 0, {.max_steps = 20'000, .max_bytes = 1 << 24});
    expect(utf8::is_valid(text.view()), "the output is not UTF-8");
    size_t previous_end = 0;
    for (const auto [begin, end] : text.get_untrusted_ranges()) {
        expect(previous_end <= begin && begin < end && end <= text.size(), "invalid untrusted range [{}, {})", begin,
               end);
        previous_end = end;
    }
}

const Target jinja_target("jinja", Target::InputFormat::Bytes, fuzz_jinja);

}  // namespace
}  // namespace runnel::fuzz
