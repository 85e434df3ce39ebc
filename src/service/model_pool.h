#pragma once

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <list>
#include <mutex>
#include <stop_token>

#include "base/os/thread.h"
#include "service/model_description.h"

namespace runnel {

/// A model that the server offers, loaded or not.
struct ModelSource {
    std::string name;
    std::set<std::string> aliases;
    std::filesystem::path path;  ///< empty for a model from the Hugging Face Hub
    bool has_vision = false;     ///< best estimate without loading the model
    bool loads_on_startup = false;
    /// Called on the loader thread for each load. May download files.
    std::function<ServiceOptions()> make_options;
    /// Like make_options, but without network access. Throws Error if a file has not been downloaded.
    std::function<ServiceOptions()> get_offline_options;
    std::vector<AdapterConfig> adapters;
};

class UnknownModel : public Error {
public:
    explicit UnknownModel(const std::string& model_name)
        : Error(std::format("there is no model \"{}\"; GET /v1/models lists them", model_name)), name(model_name) {}

    std::string name;
};

struct PoolOptions {
    std::vector<ModelSource> models;
    int max_loaded_models = 4;  ///< 0 means unlimited
    bool autoload = true;       ///< default for requests without the autoload parameter
    LogSink log = discard_log;
    /// Makes current and later calls of ModelSource::make_options fail instead of downloading.
    std::function<void()> interrupt_downloads = [] {};
};

/// A thread-safe set of named models, which are loaded on demand and evicted in least recently used order.
class ModelPool {
public:
    /// Keeps a model loaded. Must not outlive the pool.
    using Lease = std::shared_ptr<const Service>;
    using Clock = std::chrono::steady_clock;

    struct ModelStatus {
        const ModelSource& source;
        bool is_loading = false;
        bool has_failed = false;       ///< the last load failed
        Lease service;                 ///< null unless the model is loaded
        Clock::time_point expires_at;  ///< max() without an idle timeout
    };

    /// Throws Error if two models share a name.
    explicit ModelPool(PoolOptions options);
    ~ModelPool();  ///< waits for loads in progress

    // The following methods throw UnknownModel for an unknown `name`, and Error if `stop` interrupts a wait.

    /// Waits until the model is loaded. A failed load throws std::runtime_error, since the request is not at fault.
    Lease acquire_model(std::string_view name, std::optional<bool> autoload, const std::stop_token& stop);
    /// Starts the load without waiting for it to finish.
    void load_model(std::string_view name);
    /// Waits for the model's requests to end and its memory to be freed.
    void unload_model(std::string_view name, const std::stop_token& stop);
    /// Unloads the model, if it is loaded, once it has been idle for `timeout`; nullopt means never.
    void set_idle_timeout(std::string_view name, std::optional<Clock::duration> timeout);

    // The following methods neither load a model nor update its last use time.
    ModelStatus get_status(std::string_view name);
    /// Reads the model's header, or returns the cached result if the file is unchanged. Throws Error on failure.
    ModelDescription read_description(std::string_view name);
    /// Returns the adapters with the scales that the model's next load will use.
    std::vector<AdapterConfig> get_saved_adapters(std::string_view name);
    std::vector<ModelStatus> list_models();

    /// Interrupts downloads; the requests that wait for them get status 503. Other requests are still served.
    void begin_shutdown();

private:
    using Lock = std::unique_lock<std::mutex>;
    enum class State : uint8_t { Unloaded, Loading, Loaded, Unloading };

    struct Model {
        ModelSource source;
        State state = State::Unloaded;
        std::unique_ptr<Service> service;
        int ref_count = 0;                  ///< leases plus requests waiting for the load
        int evictor_count = 0;              ///< while nonzero, the model accepts no new requests
        bool is_load_requested = false;     ///< the load continues even if no request waits for it
        std::string load_error;             ///< message from the last load, if it failed
        std::vector<float> adapter_scales;  ///< saved at unload, restored at the next load
        Clock::time_point last_used;
        std::optional<Clock::duration> idle_timeout;
        int64_t host_bytes = 0;  ///< size of the weights if the model is loaded on the CPU
        std::optional<ModelDescription> description;
        std::filesystem::file_time_type description_mtime;  ///< modification time of description->path
        os::Thread loader;

        bool is_resident() const { return state == State::Loaded || state == State::Unloading; }
        bool is_requested() const { return ref_count > 0 || is_load_requested; }
        Clock::time_point get_expiry() const {
            return idle_timeout ? last_used + *idle_timeout : Clock::time_point::max();
        }
    };

    // These methods require mutex_ to be held. A method with a Lock parameter may release it temporarily.
    Model& find_model(std::string_view name);
    ModelStatus make_status(Model& model);
    Lease make_lease(Model& model, bool updates_lru);
    void start_load(Model& model);
    int count_resident() const { return static_cast<int>(std::ranges::count_if(models_, &Model::is_resident)); }
    void publish_evictable_bytes() const;
    bool wait_for_capacity(Lock& lock, Model& model, int max_resident, const std::stop_token& stop);
    Model* find_lru_model(bool includes_busy);
    void evict_model(Lock& lock, Model& model, const std::stop_token& stop,
                     const std::function<bool()>& should_abort = {});

    // These methods run on the model's loader thread.
    void run_load(Model& model, const std::stop_token& stop);
    std::unique_ptr<Service> make_service(Lock& lock, Model& model, const ServiceOptions& options,
                                          const std::stop_token& stop);

    void log_model(const Model& model, std::string_view line) { log_(std::format("{}: {}", model.source.name, line)); }
    void record_shortage();
    /// Runs on evictor_ and unloads idle models that have expired, or whose memory a request needs.
    void run_evictor(const std::stop_token& stop);

    int max_loaded_models_;
    bool autoload_;
    LogSink log_;
    std::function<void()> interrupt_downloads_;
    std::shared_ptr<TextStore> store_ = std::make_shared<TextStore>(text_store_bytes);  ///< survives evictions
    std::mutex mutex_;
    std::condition_variable_any state_changed_;
    std::map<std::string, Model*, std::less<>> models_by_name_;
    /// Serializes loads, so that each load accounts for the memory that the previous one allocated.
    std::deque<Model*> load_queue_;
    bool is_shutting_down_ = false;
    Clock::time_point shortage_start_;
    Clock::time_point last_shortage_;
    bool has_shortage_ = false;  ///< cache eviction has not resolved a memory shortage
    std::stop_source shutdown_;
    std::list<Model> models_;  ///< declared after the members that the loader threads use
    std::optional<Reclaimer> reclaimer_;
    os::Thread evictor_;
};

}  // namespace runnel
