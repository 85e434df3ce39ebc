#include "engine/engine.h"

#include <condition_variable>
#include <future>
#include <mutex>
#include <thread>
#include <utility>

#include "base/os/thread.h"
#include "engine/disk/model_digest.h"
#include "engine/embedder.h"
#include "engine/engine_core.h"

namespace runnel {
namespace {

void check_token(TokenId token, const char* field, const ModelInfo& info) {
    if (token < 0 || token >= info.vocab_size)
        throw_error("{} has token {}; expected 0 to {}", field, token, info.vocab_size - 1);
}

void check_images(const GenerationRequest& request, const ModelInfo& info) {
    int64_t end = 0;
    for (const auto& [position, tile] : request.images) {
        if (!info.vision) throw_error("this model does not support images; a vision model needs --mmproj");
        const int side = info.vision->patch_size * info.vision->merge_factor;  // pixels per token
        const Image& image = tile->image;
        if (image.width % side != 0 || image.height % side != 0 || tile->token_count <= 0 ||
            tile->token_count != image.width / side * (image.height / side))
            throw_error("an image tile of {}x{} pixels does not match {} tokens of {} pixels per side", image.width,
                        image.height, tile->token_count, side);
        if (position < end || position + tile->token_count > std::ssize(request.prompt))
            throw_error("the image at position {} overlaps another or the end of the prompt", position);
        end = position + tile->token_count;
    }
}

void check_request(const GenerationRequest& request, const ModelInfo& info) {
    info.require_generator();
    if (request.prompt.empty()) throw_error("the prompt is empty");
    const int64_t prompt_length = std::ssize(request.prompt);
    if (prompt_length >= info.context_length)
        throw ContextExceeded(static_cast<int>(prompt_length), info.context_length);
    for (const TokenId token : request.prompt) check_token(token, "the prompt", info);
    for (const auto& [token, bias] : request.sampling.logit_bias) check_token(token, "logit_bias", info);
    if (request.max_tokens.value_or(0) < 0) throw_error("max_tokens is {}; expected 0 or more", *request.max_tokens);
    if (request.top_logprobs.value_or(0) < 0)
        throw_error("top_logprobs is {}; expected 0 or more", *request.top_logprobs);
    const auto [first, end] = request.logits_range;
    if (first < 0 || end < first || end > prompt_length)
        throw_error("logits_range is [{}, {}); expected a range within the prompt's {} tokens", first, end,
                    prompt_length);
    check_images(request, info);
}

void check_text(const TokenizedText& text, const ModelInfo& info) {
    if (std::ssize(text.tokens) <= text.padding_token_count)
        throw_error("an input has 0 tokens excluding padding; expected at least 1");
    const int max_tokens = std::max(info.context_length, info.retrieval.colbert.query_token_count);
    if (std::ssize(text.tokens) > max_tokens) throw ContextExceeded(static_cast<int>(text.tokens.size()), max_tokens);
    for (const TokenId token : text.tokens) check_token(token, "an input", info);
}

std::unique_ptr<DiskCache> open_disk_cache(LoadedModel& model, const EngineOptions& options, const LogSink& log) {
    if (options.cache_directory.empty()) return nullptr;
    const DiskCache::Settings settings{
        options.cache_directory, int64_t{options.max_disk_cache_mib} << 20,
        compute_model_digest(model.files_digest, *model.backend, model.decoder, model.cache_layout, options),
        static_cast<int64_t>(model.cache_layout.kv.get_page_bytes())};
    return std::make_unique<DiskCache>(settings, model.backend->get_memory(), MemoryBudget::get_global(), log);
}

struct BlockingListener : GenerationListener {
    void on_logits(int position, std::span<const float> logits) override { visit(position, logits); }
    bool on_token(const GeneratedToken& /*token*/, const GenerationCounts& /*counts*/) override { return true; }
    void on_finish(const GenerationResult& final_result) noexcept override { result.set_value(final_result); }

    Engine::RowVisitor visit;
    std::promise<GenerationResult> result;
};

}  // namespace

/// The engine thread, which alone uses core_. mutex_ guards all state that other threads share.
class Engine::Worker {
public:
    Worker(LoadedModel& loaded, const EngineOptions& options)
        : model(loaded),
          log(options.log),
          max_queue_size_(options.max_queue_size),
          disk_cache_(open_disk_cache(model, options, make_log_sink())),
          core_(model, disk_cache_.get(), options, make_log_sink()),
          stats_(core_.get_stats()),
          reclaimer_(core_.get_budget(), [this](int64_t bytes) { request_eviction(bytes); }),
          thread_([this] { run_loop(); }) {}

    ~Worker() {
        const std::lock_guard lock(mutex_);
        is_stopping_ = true;
        wakeup_.notify_one();
    }

    void submit(std::list<SequenceGroup> groups) {
        const std::lock_guard lock(mutex_);
        if (request_count_ - model.info.max_sequences >= max_queue_size_) throw QueueFull(max_queue_size_);
        ++request_count_;
        sequence_count_ += static_cast<int>(groups.front().waiting.size());
        arrivals_.splice(arrivals_.end(), groups);
        wakeup_.notify_one();
    }

    EngineStats get_stats() const {
        const std::lock_guard lock(mutex_);
        EngineStats stats = stats_;
        stats.waiting_count = sequence_count_ - stats.running_count;
        return stats;
    }

    std::vector<std::string> drain_log_messages() {
        const std::lock_guard lock(mutex_);
        return std::exchange(log_messages_, {});
    }

    LoadedModel& model;
    LogSink log;

private:
    LogSink make_log_sink() {
        return [this](std::string_view line) {
            const std::lock_guard lock(mutex_);
            log_messages_.emplace_back(line);
        };
    }

    void request_eviction(int64_t bytes) {
        const std::lock_guard lock(mutex_);
        // The scheduler already counts evictable pages as free.
        if (std::this_thread::get_id() == thread_id_) return core_.evict_embeddings(bytes);
        bytes_to_evict_ = std::max(bytes_to_evict_, bytes);
        wakeup_.notify_one();
    }

    void run_loop() {
        constexpr std::chrono::milliseconds memory_poll_interval{10};
        std::unique_lock lock(mutex_);
        thread_id_ = std::this_thread::get_id();
        while (!is_stopping_ || sequence_count_ > 0) {
            wakeup_.wait(lock, [this] { return is_stopping_ || sequence_count_ > 0 || bytes_to_evict_ > 0; });
            std::list<SequenceGroup> arrivals = std::exchange(arrivals_, {});
            const int64_t bytes_to_evict = std::exchange(bytes_to_evict_, 0);
            const bool is_stopping = is_stopping_;
            lock.unlock();
            core_.evict(bytes_to_evict);
            core_.add_groups(std::move(arrivals));
            if (is_stopping) core_.cancel_all();
            std::list<Sequence> finished = core_.step();
            const bool has_finished = !finished.empty();
            // Update the statistics first, so that they already include a sequence when its on_finish runs.
            lock.lock();
            stats_ = core_.get_stats();
            request_count_ = core_.count_requests() + static_cast<int>(arrivals_.size());
            sequence_count_ -= static_cast<int>(finished.size());
            lock.unlock();
            for (; !finished.empty(); finished.pop_front())
                finished.front().listener->on_finish(finished.front().result);
            if (has_finished) core_.release_scratch_if_idle();
            lock.lock();
            // If sequences are waiting and none is running, they are blocked on memory.
            if (sequence_count_ > 0 && stats_.running_count == 0 && !has_finished && arrivals_.empty())
                wakeup_.wait_for(lock, memory_poll_interval);
        }
    }

    int max_queue_size_;
    mutable std::mutex mutex_;
    std::condition_variable wakeup_;
    std::list<SequenceGroup> arrivals_;
    std::vector<std::string> log_messages_;
    std::unique_ptr<DiskCache> disk_cache_;
    EngineCore core_;
    int request_count_ = 0;
    int sequence_count_ = 0;  ///< unfinished sequences, running or waiting
    int64_t bytes_to_evict_ = 0;
    bool is_stopping_ = false;
    EngineStats stats_;
    std::thread::id thread_id_;
    Reclaimer reclaimer_;
    os::Thread thread_;  ///< last, so that it is joined before the other members are destroyed
};

Engine::Engine(const ModelFiles& files, const EngineOptions& options)
    : adapter_scales_(files.adapters),
      model_(std::make_unique<LoadedModel>(load_model(files, options))),
      worker_(model_->encoder ? nullptr : std::make_unique<Worker>(*model_, options)),
      embedder_(model_->encoder ? std::make_unique<Embedder>(*model_, options) : nullptr) {
    for (const std::string& message : drain_log_messages()) options.log(message);
}

Engine::~Engine() = default;

const ModelInfo& Engine::get_info() const {
    return model_->info;
}

const Metadata& Engine::get_metadata() const {
    return model_->metadata;
}

const Tokenizer& Engine::get_tokenizer() const {
    return model_->tokenizer;
}

EngineStats Engine::get_stats() const {
    return worker_ ? worker_->get_stats() : embedder_->get_stats();
}

void Engine::submit(std::vector<Generation> generations) {
    std::list<SequenceGroup> groups(1);
    const std::vector<float> defaults = adapter_scales_.get_defaults();  // read once for all choices
    for (Generation& generation : generations) {
        GenerationRequest& request = generation.request;
        check_request(request, get_info());
        request.adapter_scales = adapter_scales_.resolve_scales(request.adapter_scales, defaults);
        groups.front().waiting.emplace_back(std::move(generation));
    }
    if (!generations.empty()) worker_->submit(std::move(groups));
}

std::vector<std::string> Engine::drain_log_messages() {
    return worker_ ? worker_->drain_log_messages() : std::vector<std::string>();
}

GenerationResult Engine::generate(GenerationRequest request, RowVisitor visit) {
    const auto listener = std::make_shared<BlockingListener>();
    listener->visit = std::move(visit);
    std::vector<Generation> generations;
    generations.push_back({std::move(request), listener});
    submit(std::move(generations));
    GenerationResult result = listener->result.get_future().get();
    for (const std::string& message : drain_log_messages()) worker_->log(message);
    if (result.failure) std::rethrow_exception(result.failure);
    return result;
}

void Engine::embed(std::span<const TokenizedText> texts, const std::stop_token& stop, const EmbeddingVisitor& visit) {
    get_info().require_embeddings();
    for (const TokenizedText& text : texts) check_text(text, get_info());
    embedder_->embed(texts, stop, visit);
}

}  // namespace runnel
