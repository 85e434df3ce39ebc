#include "runnel/runnel.h"

#include <atomic>
#include <format>
#include <memory>
#include <utility>

#include "base/error.h"
#include "base/os/os.h"
#include "base/utf8.h"
#include "frontend/service_flags.h"
#include "wire/routes.h"

namespace runnel {

/// Shared by the model handle and the running requests, so that runnel_close does not block.
struct SharedModel {
    explicit SharedModel(const ServiceOptions& options) : service(options) {}

    /// Returns true in a forked child, which has the model's memory but not its threads, and may inherit held locks.
    bool is_inherited() const { return owner_process_id != os::get_process_id(); }

    const int64_t owner_process_id = os::get_process_id();
    Service service;
    std::stop_source close_source;
};

namespace {

ServiceOptions parse_options(const char* const* options, runnel_callback on_log, void* user) {
    Arguments arguments;
    for (; options != nullptr && *options != nullptr; ++options) arguments.emplace_back(*options);
    Flags flags([on_log, user](std::string_view line) {
        if (on_log != nullptr) on_log(utf8::sanitize(line).c_str(), user);
    });
    ServiceFlags service_flags(flags);
    service_flags.declare_request_flags(flags);
    flags.parse(arguments);
    return service_flags.resolve_options();
}

/// Throws once at load time, which initializes the register table of the library's private libgcc. Without that table,
/// the process aborts when the host's unwinder crosses this library, as when a callback throws.
[[gnu::constructor]] void initialize_unwinder() {
    try {
        throw std::exception();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    }
}

/// Copies at most `size` bytes, including the terminator. Does not allocate, so it can report allocation failures.
void copy_message(std::string_view message, char* buffer, size_t size) {
    if (buffer == nullptr || size == 0) return;
    buffer[message.copy(buffer, utf8::get_complete_size(message.substr(0, size - 1)))] = '\0';
}

}  // namespace
}  // namespace runnel

using namespace runnel;

struct runnel_model {
    std::shared_ptr<SharedModel> loaded;
};

struct runnel_request {
    /// Runs the route handler, sets response_body and returns the status. Throws only if an error cannot be serialized.
    int execute(runnel_callback on_chunk, void* user) {
        const Route* route = find_route(body.empty() ? "GET" : "POST", path);
        const auto set_error = [&](const Failure& failure) {
            response_body = serialize_failure(route, failure);
            return failure.status;
        };
        const std::shared_ptr<SharedModel> loaded = model.lock();
        if (loaded && loaded->is_inherited()) {
            return set_error(
                {500, "the model was opened before a fork and has no threads in this process; open it again"});
        }
        if (!loaded || loaded->close_source.stop_requested()) return set_error({503, "the model is not open"});
        if (route == nullptr) return set_error({404, std::format("unknown route '{}'", path)});
        if (route->handler == nullptr) return set_error({501, path + " is not supported"});

        const std::stop_callback on_close(loaded->close_source.get_token(), [this] { cancel_source.request_stop(); });
        const RequestMemory memory(cancel_source.get_token());
        try {
            std::string text;
            const auto append_part = [&](const std::string& part) { append_charged(text, part); };
            ResponseWriter writer{.on_part = append_part, .stop = cancel_source.get_token()};
            if (on_chunk != nullptr)
                writer.on_chunk = [=](const std::string& chunk, std::string_view) { on_chunk(chunk.c_str(), user); };
            charge_memory(body.capacity());
            append_charged(text, handle_request(*route, loaded->service, std::move(body), writer));
            response_body = std::move(text);
            return 200;
        } catch (const std::exception& error) {
            return set_error(describe_failure(error));
        }
    }

    std::weak_ptr<SharedModel> model;
    std::string path;
    std::string body;
    std::string response_body;
    std::stop_source cancel_source;
    std::atomic<bool> has_started = false;
};

const char* runnel_version() {
    return RUNNEL_VERSION;
}

runnel_model* runnel_open(const char* const* options, runnel_callback on_log, void* user, char* error,
                          size_t error_size) {
    try {
        copy_message("", error, error_size);
        return new runnel_model{std::make_shared<SharedModel>(parse_options(options, on_log, user))};
    } catch (const std::bad_alloc&) {
        copy_message("out of memory", error, error_size);
    } catch (const std::exception& exception) {
        copy_message(exception.what(), error, error_size);
    } catch (...) {
        copy_message("the log callback threw an exception", error, error_size);
    }
    return nullptr;
}

void runnel_close(runnel_model* model) {
    if (model == nullptr || model->loaded->is_inherited()) return;  // the destructor would block forever
    model->loaded->close_source.request_stop();
    delete model;
}

runnel_request* runnel_request_new(runnel_model* model, const char* route, const char* body) {
    try {
        return new runnel_request{.model = model != nullptr ? model->loaded : nullptr,
                                  .path = route != nullptr ? route : "",
                                  .body = body != nullptr ? body : ""};
    } catch (const std::bad_alloc&) {
        return nullptr;
    }
}

int runnel_request_run(runnel_request* request, runnel_callback on_chunk, void* user) {
    if (request == nullptr) return 500;
    if (request->has_started.exchange(true)) return 409;
    try {
        return request->execute(on_chunk, user);
    } catch (...) {
        return 500;
    }
}

void runnel_request_cancel(runnel_request* request) {
    if (request != nullptr) request->cancel_source.request_stop();
}

const char* runnel_request_reply(const runnel_request* request) {
    return request != nullptr ? request->response_body.c_str() : "";
}

void runnel_request_free(runnel_request* request) {
    delete request;
}
