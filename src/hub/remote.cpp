#include "hub/remote.h"

#include <algorithm>
#include <filesystem>
#include <format>
#include <ranges>

#include <nlohmann/json.hpp>

#include "base/file.h"
#include "base/json.h"
#include "base/utf8.h"

namespace runnel::hub {
namespace {

constexpr size_t max_page_bytes = 32 << 20;
constexpr size_t max_page_values = 1 << 21;
constexpr int max_pages = 100;  // the Hub returns 1000 entries per page
constexpr int64_t max_file_bytes = int64_t{1} << 44;

bool is_hex(std::string_view text, size_t digit_count) {
    return text.size() == digit_count && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

bool is_safe_relative_path(const std::string& path) {
    const std::filesystem::path parsed(path);
    const auto is_forbidden = [](unsigned char c) { return c < 0x20 || c == '\\'; };
    const auto is_dot = [](const std::filesystem::path& component) { return component == "." || component == ".."; };
    return !parsed.has_root_path() && std::ranges::none_of(path, is_forbidden) &&
           std::none_of(parsed.begin(), parsed.end(), is_dot);
}

std::string describe_response(const HttpGetResponse& response) {
    std::string message = std::format("the Hub answered with status {}", response.status);
    const Json body = Json::parse(response.error_body, nullptr, false);
    if (!body.is_object() || !body.contains("error") || !body["error"].is_string()) return message;
    return std::format("{} ({})", message, body["error"].get<std::string>());
}

[[noreturn]] void throw_busy(const HttpGetResponse& response) {
    std::optional<std::chrono::seconds> delay = response.retry_after;
    // The Hub rounds the reset time down, so add one second.
    if (response.status == 429 && response.rate_limit_reset)
        delay = *response.rate_limit_reset + std::chrono::seconds(1);
    const std::string delay_suffix = delay ? std::format(" and asks to wait {} s", delay->count()) : "";
    throw BusyError(describe_response(response) + delay_suffix, delay);
}

}  // namespace

struct Remote::Page {
    Json body;
    std::string next_url;
};

HttpGetResponse Remote::send_request(HttpGetRequest request, const BodyCallback& on_data) {
    if (!is_token_rejected_ && is_same_origin(request.url, settings_.endpoint)) request.bearer_token = settings_.token;
    request.stop = settings_.stop;
    HttpGetResponse response = http_get(request, on_data);
    if (response.status == 401 && !request.bearer_token.empty()) {
        // The Hub rejects an expired token even for public repositories.
        settings_.log(std::format("note: trying without the token, since {}", describe_response(response)));
        is_token_rejected_ = true;
        request.bearer_token.clear();
        response = http_get(request, on_data);
    }
    const int status = response.status;
    if (status / 100 == 2) return response;
    if (status == 408 || status == 429 || status >= 500) throw_busy(response);
    if (status != 401 && status != 403 && status != 404) throw Error(describe_response(response));
    throw_error("{}; check the name and, if it is private or gated, {}", describe_response(response),
                get_access_hint());
}

std::string Remote::get_access_hint() const {
    if (is_token_rejected_) return "renew your token, which the Hub did not accept";
    if (!settings_.token.empty()) return "check that your token has access";
    return settings_.allows_implicit_token ? "set HF_TOKEN"
                                           : "pass --hf-token, since HF_HUB_DISABLE_IMPLICIT_TOKEN is set";
}

Remote::Page Remote::fetch_page(const std::string& url) {
    for (Backoff backoff = make_backoff();;) {
        const auto deadline = std::chrono::steady_clock::now() + timeouts_.page_request;
        std::string text;
        const auto append = [&text](int, std::string_view bytes) {
            text += bytes;
            if (text.size() > max_page_bytes)
                throw_error("the Hub's response is larger than {}", format_bytes(max_page_bytes));
        };
        try {
            const HttpGetResponse response = send_request({.url = url, .timeout = timeouts_.page_request}, append);
            return {parse_json(text, "the Hub's response", {max_page_values}), response.next_page_url};
        } catch (const BusyError& error) {
            if (!backoff.wait_before_retry(error)) throw;
        } catch (const NetworkError& error) {
            // Do not retry if the first connection fails (the machine is probably offline) or the request timed out.
            const bool never_connected = commit_.empty() && dynamic_cast<const ConnectError*>(&error) != nullptr;
            const bool timed_out = std::chrono::steady_clock::now() + std::chrono::seconds(1) > deadline;
            if (!never_connected && !timed_out && backoff.wait_before_retry(error)) continue;
            throw UnreachableError(std::format("cannot reach the Hub: {}", error.what()));
        }
    }
}

Remote::Remote(std::string repository, const Settings& settings, Timeouts timeouts)
    : repository_(std::move(repository)), settings_(settings), timeouts_(timeouts) {
    try {
        const std::string url = std::format("{}/api/models/{}/revision/main", settings_.endpoint, repository_);
        commit_ = fetch_page(url).body.at("sha").get<std::string>();
        if (!is_hex(commit_, 40))
            throw_error("the Hub's response has '{}' where a commit was expected", utf8::truncate(commit_, 60));
        fetch_file_list();
    } catch (const Json::exception& error) {
        throw_error("the Hub's response does not have the expected form: {}", error.what());
    }
}

void Remote::fetch_file_list() {
    std::string url = std::format("{}/api/models/{}/tree/{}?recursive=true", settings_.endpoint, repository_, commit_);
    for (int page_count = 0; !url.empty(); ++page_count) {
        if (page_count == max_pages) throw_error("the list of files is longer than the limit of {} pages", max_pages);
        const Page page = fetch_page(url);
        for (const Json& entry : page.body.get_ref<const Json::array_t&>()) {
            if (entry.at("type") != "file") continue;
            const Json& content = entry.contains("lfs") && entry["lfs"].is_object() ? entry["lfs"] : entry;
            const auto path = entry.at("path").get<std::string>();
            files_[path] = {path, entry.at("size").get<int64_t>(), content.at("oid").get<std::string>()};
        }
        url = page.next_url;
    }
}

std::vector<std::string> Remote::list_paths() const {
    return files_ | std::views::keys | std::ranges::to<std::vector>();
}

const RemoteFile& Remote::get_file(const std::string& path) const {
    const RemoteFile& file = files_.at(path);
    if (!is_safe_relative_path(path))
        throw_error("the Hub lists '{}', which is not a path inside the repository", path);
    if (file.size < 0 || file.size > max_file_bytes) throw_error("the Hub lists {} with a size of {}", path, file.size);
    if (file.hash.starts_with('*'))
        throw_error("the repository is gated: accept its terms on the Hub, and {}", get_access_hint());
    if (!is_hex(file.hash, 40) && !is_hex(file.hash, 64)) {
        throw_error("the Hub lists {} with '{}' where a checksum was expected", path, utf8::truncate(file.hash, 70));
    }
    return file;
}

std::string Remote::make_file_url(const RemoteFile& file) const {
    return std::format("{}/{}/resolve/{}/{}", settings_.endpoint, repository_, commit_, escape_url_path(file.path));
}

void Remote::download(const RemoteFile& file, int64_t first_byte, const DataCallback& on_data) {
    int64_t received_bytes = 0;
    send_request({.url = make_file_url(file), .first_byte = first_byte}, [&](int status, std::string_view bytes) {
        on_data((status == 206 ? first_byte : 0) + received_bytes, bytes);
        received_bytes += static_cast<int64_t>(bytes.size());
    });
}

std::string Remote::read_prefix(const RemoteFile& file, size_t byte_count) {
    struct TransferComplete : std::exception {};  // aborts the transfer if the server ignores the range
    for (Backoff backoff = make_backoff();;) {
        std::string prefix;
        try {
            send_request({.url = make_file_url(file), .last_byte = static_cast<int64_t>(byte_count) - 1},
                         [&](int, std::string_view bytes) {
                             prefix += bytes;
                             if (prefix.size() > byte_count) throw TransferComplete();
                         });
            return prefix;
        } catch (const TransferComplete&) {
            return prefix.substr(0, byte_count);
        } catch (const NetworkError& error) {
            if (!backoff.wait_before_retry(error)) throw;
        }
    }
}

}  // namespace runnel::hub
