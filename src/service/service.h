#pragma once

#include <span>

#include "chat/chat_template.h"
#include "engine/engine.h"
#include "service/image_loader.h"
#include "service/requests.h"
#include "service/retrieval.h"
#include "service/service_options.h"

namespace runnel {

struct GenerationGroup;
struct TokenPrompt;

/// Returns the name of the adapter's directory, or of its GGUF file without the extension.
std::string get_adapter_name(const AdapterConfig& adapter);

/// A loaded model that serves typed requests, independent of wire format and transport. Thread-safe. An invalid request
/// throws Error before its first event.
class Service {
public:
    explicit Service(ServiceOptions options);

    /// These return the configured defaults and a seed, which a front end overrides with the request's fields.
    GenerationSettings make_default_settings() const;
    ChatRequest make_default_chat() const;

    // These block until every choice has finished.
    void chat(const ChatRequest& request, const StreamCallbacks& callbacks) const;
    void complete(const CompletionRequest& request, const StreamCallbacks& callbacks) const;

    /// Calls `visitor` for each text in order, on the calling thread. Returns the total token count.
    int64_t embed(const EmbedRequest& request, const std::stop_token& stop, const EmbeddingVisitor& visitor) const {
        return embed_texts(*engine_, request, stop, visitor);
    }
    Ranking rerank(const RerankRequest& request, const std::stop_token& stop) const {
        return rank_documents(*engine_, request, stop);
    }

    /// Throws ContextExceeded before rendering if `conversation` is far longer than the context length.
    ChatPrompt render_prompt(const Conversation& conversation, int min_token_limit = 0) const;

    /// Returns the prompt's token count. Throws ContextExceeded if it exceeds max(context length, min_token_limit).
    int count_tokens(const ChatRequest& request, const StreamCallbacks& callbacks,
                     int min_token_limit = max_counted_tokens) const;

    /// Tokenizes a completion prompt. With adds_bos, a prompt that starts with text gets BOS if the model uses one.
    std::vector<TokenId> encode_prompt(std::span<const PromptPart> parts, bool adds_bos = true) const;

    /// Returns the index of the adapter that `name` selects: its name, optionally with `.gguf` or `:latest`.
    /// The model's own names select none. Throws Error if several adapters have that name.
    std::optional<size_t> find_adapter(std::string_view name) const;

    const std::string& get_name() const { return name_; }
    int64_t get_created_time() const { return created_time_; }  ///< Unix time in seconds
    const ServiceOptions& get_options() const { return options_; }
    const ModelInfo& get_info() const { return engine_->get_info(); }
    const Tokenizer& get_tokenizer() const { return engine_->get_tokenizer(); }
    const ChatTemplate& get_chat_template() const { return chat_template_; }
    EngineStats get_stats() const { return engine_->get_stats(); }
    AdapterScales& get_adapter_scales() const { return engine_->get_adapter_scales(); }
    TextStore& get_store() const { return *options_.store; }

private:
    TokenPrompt tokenize_prompt(const ChatPrompt& prompt, const GenerationSettings& settings,
                                const StreamCallbacks& callbacks, int min_token_limit = 0) const;
    std::optional<ResponseFormat> get_default_format() const;
    void run_group(GenerationGroup group, const StructuredOutputOptions& output_options,
                   const StreamCallbacks& callbacks) const;

    ServiceOptions options_;
    std::shared_ptr<const Json> template_kwargs_;  ///< a JSON object
    std::unique_ptr<Engine> engine_;
    std::string name_;
    int64_t created_time_;
    ChatTemplate chat_template_;
    ConstraintCompiler constraint_compiler_;
    std::unique_ptr<ImageLoader> image_loader_;  ///< null for a text-only model
    /// Lists of ignored schema keywords already logged. Without log_activity, each list is logged only once.
    mutable LruCache<std::string, bool> logged_keywords_{64};
};

}  // namespace runnel
