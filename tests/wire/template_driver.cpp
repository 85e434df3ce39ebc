// Test driver for ChatTemplate: reads JSON lines of {"source", "messages", "tools", ...} and writes for each the
// rendered prompt and the template's properties, or {"error"}.

#include <iostream>
#include <map>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "chat/chat_format.h"
#include "wire/openai/requests.h"

namespace runnel {
namespace {

Json render_request(const ChatTemplate& chat_template, const Json& request) {
    ChatRequest chat{.conversation = {.prefill = request.value("prefill", true),
                                      .preserve_reasoning = request.value("preserve_reasoning", false),
                                      .now = request.at("now").get<std::time_t>()}};
    openai::read_prompt_fields({&request, ""}, request.value("allow_images", false), chat);
    const ChatPrompt prompt = chat_template.render(chat.conversation);
    Json literal_ranges = Json::array(), images = Json::array();
    for (const ByteRange& range : prompt.literal_ranges) literal_ranges.push_back({range.begin, range.end});
    for (const auto& [range, image] : prompt.images) {
        images.push_back({range.begin, image->url, image->low_detail, image->field_name});
    }
    return {{"text", prompt.text},
            {"plain", literal_ranges},
            {"images", images},
            {"in_reasoning", prompt.in_reasoning},
            {"continues_answer", prompt.continues_content},
            {"dialect", chat_template.get_format().get_name()},
            {"repairs", chat_template.get_defects()}};
}

}  // namespace
}  // namespace runnel

int main() try {
    using namespace runnel;
    std::map<std::string, ChatTemplate> templates;
    for (std::string line; std::getline(std::cin, line);) {
        const Json request = parse_json(line, "the request");
        const std::string source = request.at("source");
        Json response;
        try {
            response = render_request(
                templates.try_emplace(source, source, "<|startoftext|>", "<|im_end|>").first->second, request);
        } catch (const Error& error) {
            response = {{"error", error.what()}};
        }
        std::cout << dump_json(response) << '\n' << std::flush;
    }
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
