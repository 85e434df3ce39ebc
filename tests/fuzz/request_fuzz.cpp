// The input is a request body, sent to each route whose main field it contains. RUNNEL_FUZZ_MODEL is the path of a
// small vision model; RUNNEL_FUZZ_EMBEDDING and RUNNEL_FUZZ_COLBERT are small embedding and ColBERT models.

#include <algorithm>
#include <climits>
#include <map>

#include <nlohmann/json.hpp>

#include "base/digest.h"
#include "chat/chat_format.h"
#include "fuzz_target.h"
#include "wire/openai/requests.h"

namespace runnel::fuzz {
namespace {

constexpr int max_generated_tokens = 4;

ServiceOptions make_service_options(const char* env_name) {
    const char* model = std::getenv(env_name);
    expect(model != nullptr, "{} is not set", env_name);
    ServiceOptions options{.files = {.model = model, .quantize = BlockType::Q4_0},
                           .engine = {.thread_count = 1, .context_length = 512, .max_cache_bytes = 8 << 20},
                           .max_tokens = max_generated_tokens,
                           .seed = 1};
    // Remote URLs and the media directory are disabled, so no input can fetch a URL or open a file.
    options.images = {
        .max_tiles = 1, .min_tokens = 1, .max_tokens = 4, .allow_remote_urls = false, .media_directory = {}};
    return options;
}

/// Returns the cached service for the model in the environment variable `env_name`.
const Service& get_service(const char* env_name) {
    // libcrypto is initialized before `services` so that its exit handler runs after their destructors. An engine
    // thread that ends after that handler leaks libcrypto's thread-local state.
    [[maybe_unused]] static const Sha256 initial_digest = Hasher().finish();
    static std::map<std::string, Service> services;
    try {
        return services.try_emplace(env_name, make_service_options(env_name)).first->second;
    } catch (const Error& error) {
        expect(false, "the model does not load: {}", error.what());
        throw;
    }
}

void check_response(const std::string& response) {
    expect(Json::accept(response), "a response is not JSON: {}", response);
}

/// Checks that message text cannot inject an end-of-turn token: the prompt must have exactly one per message.
void check_turn_count(const Json& messages) {
    const std::string_view turn_end = detect_chat_format().get_delimiters().turn_end;
    static const ChatTemplate chat_template("", "<|startoftext|>", turn_end);
    const Json request = {{"messages", messages}, {"continue_final_message", false}};
    ChatRequest parsed;
    openai::read_prompt_fields({&request, ""}, true, parsed);
    const ChatPrompt prompt = chat_template.render(parsed.conversation);
    size_t turn_count = 0;
    for (size_t offset = 0; (offset = prompt.text.find(turn_end, offset)) != std::string::npos; ++offset) {
        const auto overlaps = [&](ByteRange range) {
            return range.begin < offset + turn_end.size() && offset < range.end;
        };
        if (std::none_of(prompt.literal_ranges.begin(), prompt.literal_ranges.end(), overlaps)) ++turn_count;
    }
    expect(turn_count == messages.size(), "{} messages end {} turns", messages.size(), turn_count);
}

void cap_max_tokens(Json& fields) {
    for (const char* name : {"max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict", "num_predict"}) {
        if (fields.contains(name) && fields[name] > max_generated_tokens && fields[name] <= INT_MAX) {
            fields[name] = max_generated_tokens;
        }
    }
}

void fuzz_request(std::string_view body) {
    Json request = parse_json(body, "the input");
    cap_max_tokens(request);
    if (request.contains("options")) cap_max_tokens(request["options"]);
    const auto post = [&request](std::string_view path, const char* model = "RUNNEL_FUZZ_MODEL") {
        const std::string response =
            handle_request(*find_route(path), get_service(model), dump_json(request),
                           {[](const std::string& chunk, std::string_view /*event*/) { check_response(chunk); }});
        if (!response.empty()) check_response(response);
    };
    if (request.contains("content")) try_run([&] { post("/tokenize"); });
    if (request.contains("tokens")) try_run([&] { post("/detokenize"); });
    if (request.contains("query")) return post("/rerank", "RUNNEL_FUZZ_COLBERT");
    if (request.contains("inputs")) {
        for (const char* path : {"/v1/embeddings", "/embedding", "/embed", "/api/embed", "/api/embeddings"}) {
            try_run([&] { post(path, "RUNNEL_FUZZ_EMBEDDING"); });
        }
    } else if (request.contains("input")) {
        post("/v1/responses");
    } else if (request.contains("prompt")) {
        try_run([&] { post("/api/generate"); });
        try_run([&] { post("/v1/completions"); });
        try_run([&] { post("/completion"); });
    } else {
        try_run([&] { post("/v1/messages"); });
        try_run([&] { post("/api/chat"); });
        post("/v1/chat/completions");
        check_turn_count(request["messages"]);
    }
}

const Target request_target("request", Target::InputFormat::Json, fuzz_request);

}  // namespace
}  // namespace runnel::fuzz
