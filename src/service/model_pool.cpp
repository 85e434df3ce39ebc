#include "service/model_pool.h"

#include <algorithm>
#include <climits>
#include <format>
#include <ranges>
#include <stdexcept>
#include <utility>

#include "base/os/os.h"
#include "base/utf8.h"
#include "engine/backend_selection.h"
#include "service/failure.h"

namespace runnel {
namespace {

/// How long a queued load waits for any model to become idle before it drains the least recently used one.
constexpr std::chrono::seconds idle_wait_timeout{15};

/// How long the caches have to resolve a memory shortage before an idle model is evicted for it.
constexpr std::chrono::milliseconds shortage_grace_period{200};
/// Calls of record_shortage that are further apart than this interval belong to different shortages.
constexpr std::chrono::milliseconds max_shortage_interval{500};

[[noreturn]] void throw_cancelled() {
    throw_error("the request was cancelled");
}

}  // namespace

ModelPool::ModelPool(PoolOptions options)
    : max_loaded_models_(options.max_loaded_models > 0 ? options.max_loaded_models : INT_MAX),
      autoload_(options.autoload),
      log_(std::move(options.log)),
      interrupt_downloads_(std::move(options.interrupt_downloads)) {
    for (ModelSource& source : options.models) {
        Model& model = models_.emplace_back(Model{std::move(source)});
        std::set<std::string> names = model.source.aliases;
        names.insert(model.source.name);
        for (const std::string& name : names) {
            if (!models_by_name_.emplace(name, &model).second) throw_error("two models have the name \"{}\"", name);
        }
    }
    std::map<std::string, std::set<Model*>> adapter_owners;
    for (Model& model : models_) {
        for (const auto& adapter : model.source.adapters) adapter_owners[get_adapter_name(adapter)].insert(&model);
    }
    for (const auto& [name, owners] : adapter_owners) {
        if (owners.size() == 1) models_by_name_.emplace(name, *owners.begin());
    }
    const auto loads_on_startup = [](const Model& model) { return model.source.loads_on_startup; };
    if (const auto count = std::ranges::count_if(models_, loads_on_startup); count > max_loaded_models_) {
        throw_error("{} models have load-on-startup, but --models-max is {}", count, max_loaded_models_);
    }
    for (const Model& model : models_ | std::views::filter(loads_on_startup)) load_model(model.source.name);
    reclaimer_.emplace(MemoryBudget::get_global(), [this](int64_t /*bytes*/) { record_shortage(); });
    evictor_ = os::Thread([this] { run_evictor(shutdown_.get_token()); });
}

ModelPool::~ModelPool() {
    reclaimer_.reset();
    shutdown_.request_stop();
    evictor_.join();
    for (Model& model : models_) model.loader = {};  // join all first: each loader reads the other models
    MemoryBudget::get_global().set_evictable(0, 0);
}

ModelPool::Lease ModelPool::acquire_model(std::string_view name, std::optional<bool> autoload,
                                          const std::stop_token& stop) {
    Lock lock(mutex_);
    Model& model = find_model(name);
    const auto is_not_evicting = [&] { return model.evictor_count == 0 && model.state != State::Unloading; };
    if (!state_changed_.wait(lock, stop, is_not_evicting)) throw_cancelled();
    if (model.state == State::Unloaded) {
        if (!autoload.value_or(autoload_))
            throw_error("the model \"{}\" is not loaded; POST /models/load", model.source.name);
        start_load(model);
    }
    ++model.ref_count;
    const auto has_finished = [&] { return model.state == State::Loaded || model.state == State::Unloaded; };
    const bool has_load_finished = state_changed_.wait(lock, stop, has_finished);
    --model.ref_count;
    if (model.state == State::Loaded) return make_lease(model, true);
    state_changed_.notify_all();
    if (!has_load_finished) throw_cancelled();
    if (is_shutting_down_) throw HttpError(503, "the server is shutting down");
    throw std::runtime_error(std::format("the model \"{}\" failed to load: {}", model.source.name, model.load_error));
}

void ModelPool::load_model(std::string_view name) {
    Lock lock(mutex_);
    Model& model = find_model(name);
    state_changed_.wait(lock, [&] { return model.state != State::Unloading; });
    if (model.state == State::Unloaded) start_load(model);
    model.is_load_requested = true;
}

void ModelPool::unload_model(std::string_view name, const std::stop_token& stop) {
    Lock lock(mutex_);
    Model& model = find_model(name);
    model.is_load_requested = false;
    state_changed_.notify_all();
    evict_model(lock, model, stop);
    if (stop.stop_requested()) throw_cancelled();
}

void ModelPool::set_idle_timeout(std::string_view name, std::optional<Clock::duration> timeout) {
    const Lock lock(mutex_);
    if (Model& model = find_model(name); model.state == State::Loaded) model.idle_timeout = timeout;
    state_changed_.notify_all();
}

ModelDescription ModelPool::read_description(std::string_view name) {
    Lock lock(mutex_);
    Model& model = find_model(name);
    lock.unlock();
    const ServiceOptions options = model.source.get_offline_options();
    std::error_code ignored_error;  // read_model_description reports an unreadable file
    const auto mtime = std::filesystem::last_write_time(options.files.model, ignored_error);
    lock.lock();
    if (model.description && model.description->path == options.files.model && model.description_mtime == mtime) {
        return *model.description;
    }
    lock.unlock();
    ModelDescription description = read_model_description(options);
    lock.lock();
    model.description = description;
    model.description_mtime = mtime;
    return description;
}

std::vector<AdapterConfig> ModelPool::get_saved_adapters(std::string_view name) {
    Lock lock(mutex_);
    const Model& model = find_model(name);
    const std::vector<float> scales = model.adapter_scales;
    lock.unlock();
    if (model.source.adapters.empty()) return {};
    std::vector<AdapterConfig> adapters = model.source.get_offline_options().files.adapters;
    for (size_t i = 0; i < scales.size(); ++i) adapters[i].scale = scales[i];
    return adapters;
}

void ModelPool::begin_shutdown() {
    const Lock lock(mutex_);
    is_shutting_down_ = true;
    interrupt_downloads_();
}

ModelPool::ModelStatus ModelPool::get_status(std::string_view name) {
    const Lock lock(mutex_);
    return make_status(find_model(name));
}

std::vector<ModelPool::ModelStatus> ModelPool::list_models() {
    std::vector<ModelStatus> statuses;  // destroyed after the lock, because releasing a lease locks mutex_
    statuses.reserve(models_.size());
    const Lock lock(mutex_);
    for (Model& model : models_) statuses.push_back(make_status(model));
    return statuses;
}

ModelPool::Model& ModelPool::find_model(std::string_view name) {
    constexpr std::string_view ollama_tag = ":latest";
    auto it = models_by_name_.find(name);
    if (it == models_by_name_.end() && name.ends_with(ollama_tag)) {
        it = models_by_name_.find(name.substr(0, name.size() - ollama_tag.size()));
    }
    if (it == models_by_name_.end()) throw UnknownModel(std::string(utf8::truncate(name, 200)));
    return *it->second;
}

ModelPool::ModelStatus ModelPool::make_status(Model& model) {
    return {model.source, model.state == State::Loading, !model.load_error.empty(),
            model.state == State::Loaded ? make_lease(model, false) : nullptr, model.get_expiry()};
}

ModelPool::Lease ModelPool::make_lease(Model& model, bool updates_lru) {
    struct LeaseGuard {
        LeaseGuard(ModelPool& owner, Model& leased, bool updates) : pool(owner), model(leased), updates_lru(updates) {
            ++model.ref_count;
            pool.publish_evictable_bytes();
        }
        LeaseGuard(const LeaseGuard&) = delete;
        LeaseGuard& operator=(const LeaseGuard&) = delete;
        ~LeaseGuard() {
            const Lock lock(pool.mutex_);
            if (updates_lru) model.last_used = Clock::now();
            if (--model.ref_count == 0) pool.state_changed_.notify_all();
            pool.publish_evictable_bytes();
        }

        ModelPool& pool;
        Model& model;
        bool updates_lru;
    };
    if (updates_lru) model.last_used = Clock::now();
    return {std::make_shared<LeaseGuard>(*this, model, updates_lru), model.service.get()};
}

void ModelPool::start_load(Model& model) {
    // A previous loader thread never locks mutex_ again, so joining it here cannot deadlock.
    model.loader = os::Thread([this, &model] { run_load(model, shutdown_.get_token()); });
    model.state = State::Loading;
    model.is_load_requested = false;
}

void ModelPool::publish_evictable_bytes() const {
    int64_t idle_bytes = 0;
    int64_t busy_bytes = 0;
    int64_t min_busy_bytes = INT64_MAX;
    for (const Model& model : models_) {
        if (!model.is_resident()) continue;
        (model.ref_count == 0 ? idle_bytes : busy_bytes) += model.host_bytes;
        if (model.ref_count > 0) min_busy_bytes = std::min(min_busy_bytes, model.host_bytes);
    }
    // The smallest busy model is excluded, because a request cannot evict the model that it runs on.
    MemoryBudget::get_global().set_evictable(idle_bytes, busy_bytes - std::min(busy_bytes, min_busy_bytes));
}

/// Evicts models until at most `max_resident` remain. Returns false if the load is cancelled first.
bool ModelPool::wait_for_capacity(Lock& lock, Model& model, int max_resident, const std::stop_token& stop) {
    const auto is_unloading = [](const Model& other) { return other.state == State::Unloading; };
    const Clock::time_point deadline = Clock::now() + idle_wait_timeout;
    const auto has_capacity = [&] { return count_resident() <= max_resident; };
    while (!has_capacity()) {
        if (stop.stop_requested() || !model.is_requested()) return false;
        Model* victim = find_lru_model(false);
        if (!victim && Clock::now() >= deadline) victim = find_lru_model(true);
        if (victim && std::ranges::none_of(models_, is_unloading)) {
            evict_model(lock, *victim, stop,
                        [&] { return !model.is_requested() || has_capacity() || find_lru_model(false); });
        } else {
            state_changed_.wait_for(lock, std::chrono::milliseconds(200));  // polls `stop` and the deadline
        }
    }
    return true;
}

ModelPool::Model* ModelPool::find_lru_model(bool includes_busy) {
    Model* oldest = nullptr;
    for (Model& model : models_) {
        if (model.state != State::Loaded || (model.ref_count > 0 && !includes_busy)) continue;
        if (!oldest || model.last_used < oldest->last_used) oldest = &model;
    }
    return oldest;
}

/// Waits until `model` is idle and unloads it. The wait also ends on a stop request or when should_abort returns true.
void ModelPool::evict_model(Lock& lock, Model& model, const std::stop_token& stop,
                            const std::function<bool()>& should_abort) {
    ++model.evictor_count;
    if (model.state == State::Loaded && model.ref_count > 0) {
        lock.unlock();
        log_model(model, "accepts no more requests, so that it can be unloaded");
        lock.lock();
    }
    const auto is_idle = [&] { return model.state == State::Loaded && model.ref_count == 0; };
    state_changed_.wait(
        lock, stop, [&] { return is_idle() || model.state == State::Unloaded || (should_abort && should_abort()); });
    --model.evictor_count;
    if (is_idle()) {
        model.adapter_scales = model.service->get_adapter_scales().get_defaults();
        model.state = State::Unloading;
        lock.unlock();
        model.service.reset();
        os::release_free_memory();
        log_model(model, "unloaded");
        lock.lock();
        model.state = State::Unloaded;
        model.idle_timeout.reset();
        publish_evictable_bytes();
    }
    state_changed_.notify_all();
}

/// Enforces max_loaded_models_ only after the load has succeeded, so that a failed load evicts nothing.
void ModelPool::run_load(Model& model, const std::stop_token& stop) {
    Lock lock(mutex_);  // start_load's caller has now set is_load_requested, or incremented ref_count
    std::unique_ptr<Service> service;
    std::string load_error;
    try {
        lock.unlock();
        ServiceOptions options = model.source.make_options();
        options.aliases = {model.source.name};
        options.store = store_;
        const std::vector<float>& scales = model.adapter_scales;
        for (size_t i = 0; i < scales.size(); ++i) options.files.adapters[i].scale = scales[i];
        options.engine.log = [this, &model](std::string_view line) { log_model(model, line); };
        lock.lock();
        load_queue_.push_back(&model);
        // A request may arrive while an abandoned load is being freed.
        const auto should_wake = [&] { return load_queue_.front() == &model || !model.is_requested(); };
        while (state_changed_.wait(lock, stop, should_wake) && model.is_requested() && !stop.stop_requested()) {
            service = make_service(lock, model, options, stop);
            const bool has_capacity = service && wait_for_capacity(lock, model, max_loaded_models_ - 1, stop);
            lock.unlock();
            if (has_capacity) {
                options.engine.log("loaded");
                break;
            }
            service.reset();
            os::release_free_memory();
            lock.lock();
        }
    } catch (const std::exception& error) {
        if (lock) lock.unlock();
        service.reset();
        load_error = error.what();
        os::release_free_memory();
        log_model(model, "failed to load: " + load_error);
    }
    if (!lock) lock.lock();
    std::erase(load_queue_, &model);
    model.load_error = std::move(load_error);
    model.host_bytes =
        service && service->get_info().capabilities.uses_host_memory ? service->get_info().weight_bytes : 0;
    model.service = std::move(service);
    model.state = model.service ? State::Loaded : State::Unloaded;
    model.last_used = Clock::now();
    publish_evictable_bytes();
    state_changed_.notify_all();
}

/// Evicts other models first only if `model` needs their memory. Returns null if the load is cancelled meanwhile.
std::unique_ptr<Service> ModelPool::make_service(Lock& lock, Model& model, const ServiceOptions& options,
                                                 const std::stop_token& stop) {
    // A model that does not fit beside another on the GPU would run on the CPU instead.
    const auto uses_gpu = [](const Model& other) {
        return other.state == State::Loaded && !other.service->get_info().capabilities.uses_host_memory;
    };
    if (options.engine.gpu != GpuPolicy::Never && std::ranges::any_of(models_, uses_gpu)) {
        lock.unlock();
        read_model_description(options);  // throws for an invalid file
        lock.lock();
        if (!wait_for_capacity(lock, model, max_loaded_models_ - 1, stop)) return nullptr;
    }
    while (true) {
        const int resident_count = count_resident();
        int64_t resident_bytes = 0;
        for (const Model& other : models_) resident_bytes += other.is_resident() ? other.host_bytes : 0;
        lock.unlock();
        try {
            auto service = std::make_unique<Service>(options);
            lock.lock();
            return service;
        } catch (const ModelTooLarge&) {
            const ModelDescription header = read_model_description(options);
            // Every type that --quantize accepts has at least 4 bits per weight.
            const int64_t min_bytes = options.files.quantize ? header.parameter_count / 2 : header.weight_bytes;
            const int64_t max_free_bytes =
                query_available_memory() + MemoryBudget::get_global().get_reserved_bytes() + resident_bytes;
            if (resident_count == 0 || min_bytes > max_free_bytes) throw;
        }
        lock.lock();
        if (!wait_for_capacity(lock, model, resident_count - 1, stop)) return nullptr;
    }
}

/// MemoryBudget calls this method repeatedly while a request waits for memory.
void ModelPool::record_shortage() {
    if (!MemoryBudget::get_global().is_bound_by_system()) return;  // weights do not count against --memory-budget
    const Lock lock(mutex_);
    const Clock::time_point now = Clock::now();
    if (now - std::exchange(last_shortage_, now) > max_shortage_interval) shortage_start_ = now;
    if (now - shortage_start_ < shortage_grace_period) return;
    has_shortage_ = true;
    state_changed_.notify_all();
}

void ModelPool::run_evictor(const std::stop_token& stop) {
    const auto find_next_to_expire = [this] {
        Model* next = nullptr;
        for (Model& model : models_) {
            if (model.state != State::Loaded || model.ref_count > 0 || !model.idle_timeout) continue;
            if (!next || model.get_expiry() < next->get_expiry()) next = &model;
        }
        return next;
    };
    const auto get_next_expiry = [&] {
        const Model* next = find_next_to_expire();
        return next ? next->get_expiry() : Clock::time_point::max();
    };
    Lock lock(mutex_);
    while (!stop.stop_requested()) {
        const Clock::time_point expiry = get_next_expiry();
        Model* victim = has_shortage_ ? find_lru_model(false) : nullptr;
        if (expiry <= Clock::now()) victim = find_next_to_expire();
        if (victim) evict_model(lock, *victim, stop);
        if (std::exchange(has_shortage_, false)) shortage_start_ = Clock::now();
        state_changed_.wait_until(lock, stop, std::min(expiry, Clock::now() + std::chrono::hours(1)),
                                  [&] { return has_shortage_ || get_next_expiry() != expiry; });
    }
}

}  // namespace runnel
