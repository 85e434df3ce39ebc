#include "server/access.h"

#include <algorithm>

#include <openssl/crypto.h>

#include "base/text.h"
#include "server/http_server.h"

namespace runnel {
namespace {

/// Returns the SHA-256 of `key`. Comparing digests leaks neither the length nor a prefix of a key.
Sha256 hash_api_key(std::string_view key) {
    return Hasher().add(key).finish();
}

/// Returns a Host header in lower case, without its port and IPv6 brackets.
std::string parse_host_name(std::string_view host) {
    const size_t colon = host.rfind(':');
    if (colon != std::string_view::npos && host.find_first_not_of("0123456789", colon + 1) == std::string_view::npos) {
        host = host.substr(0, colon);
    }
    if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
    return to_lower(host);
}

bool is_listed(const std::vector<std::string>& list, std::string_view item) {
    return std::ranges::contains(list, item) || std::ranges::contains(list, "*");
}

bool is_local_origin(std::string_view origin) {
    if (!origin.starts_with("http://") && !origin.starts_with("https://")) return false;
    const std::string name = parse_host_name(origin.substr(origin.find("//") + 2));
    return name == "localhost" || name == "127.0.0.1" || name == "::1";
}

}  // namespace

AccessRules::AccessRules(const ServerOptions& options, bool is_loopback) {
    allowed_hosts_ = {is_loopback ? to_lower(options.host) : "*", "localhost"};
    for (const std::string& host : options.allowed_hosts) allowed_hosts_.push_back(parse_host_name(host));
    for (const std::string& origin : options.cors_origins) {
        allowed_origins_.push_back(to_lower(origin.substr(0, origin.find_last_not_of('/') + 1)));
    }
    for (const std::string& key : options.api_keys) {
        if (key.empty()) throw_error("an API key must not be empty");
        key_digests_.push_back(hash_api_key(key));
    }
}

void AccessRules::check_host(const HttpRequest& request) const {
    if (!request.headers.contains("host")) return;  // an HTTP/1.0 client, which is not a browser
    const std::string name = parse_host_name(request.get_header("host"));
    if (is_listed(allowed_hosts_, name) || is_loopback_address(name)) return;
    throw HttpError(403, "this server listens on loopback and the Host header is not local; see --allowed-hosts");
}

HttpHeaders AccessRules::check_origin(const HttpRequest& request) const {
    const std::string origin = to_lower(request.get_header("origin"));
    if (origin.empty()) return {};
    if (is_listed(allowed_origins_, origin) || (is_local_origin(origin) && is_listed(allowed_origins_, "localhost"))) {
        HttpHeaders headers = {
            {"Access-Control-Allow-Origin", std::string(request.get_header("origin"))},
            {"Access-Control-Expose-Headers", std::string("Retry-After, ") + ignored_keywords_header},
            {"Vary", "Origin"}};
        if (request.method == "OPTIONS") {
            headers.emplace_back("Access-Control-Allow-Methods", "GET, POST");
            headers.emplace_back("Access-Control-Allow-Headers", request.get_header("access-control-request-headers"));
            headers.emplace_back("Access-Control-Max-Age", "600");
        }
        return headers;
    }
    // Behind a proxy that rewrites Host, only Sec-Fetch-Site identifies a same-origin request.
    const std::string host = to_lower(request.get_header("host"));
    if (request.get_header("sec-fetch-site") == "same-origin") return {};
    if (origin == "http://" + host || origin == "https://" + host) return {};
    throw HttpError(403, "requests from other origins are not allowed; see --cors-origins");
}

std::string_view AccessRules::check_api_key(const HttpRequest& request) const {
    if (key_digests_.empty()) return {};
    constexpr std::string_view scheme = "bearer ";
    auto key = request.get_header(request.headers.contains("authorization") ? "authorization" : "x-api-key");
    if (to_lower(key.substr(0, scheme.size())) == scheme) key.remove_prefix(scheme.size());

    const Sha256 digest = hash_api_key(key);
    int match_count = 0;
    for (const Sha256& expected : key_digests_) match_count += CRYPTO_memcmp(&digest, &expected, sizeof digest) == 0;
    if (match_count == 0) throw HttpError(401, "Invalid API Key");
    return key;
}

}  // namespace runnel
