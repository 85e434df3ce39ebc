#pragma once

#include <string>
#include <vector>

#include "base/digest.h"
#include "server/http_message.h"
#include "server/server.h"

namespace runnel {

constexpr const char* ignored_keywords_header = "Runnel-Ignored-Keywords";

/// Host, CORS and API key checks. Each check throws HttpError on failure.
class AccessRules {
public:
    AccessRules(const ServerOptions& options, bool is_loopback);

    /// Prevents DNS rebinding: a server on loopback accepts only local or allowed names in the Host header.
    void check_host(const HttpRequest& request) const;

    /// Returns the CORS headers for an allowed origin. Rejects other origins, because a browser would still send their
    /// requests and hide only the responses.
    HttpHeaders check_origin(const HttpRequest& request) const;

    /// Returns the key that matched, as a view of `request`; empty if no keys are configured.
    std::string_view check_api_key(const HttpRequest& request) const;

private:
    std::vector<std::string> allowed_hosts_;
    std::vector<std::string> allowed_origins_;
    std::vector<Sha256> key_digests_;
};

}  // namespace runnel
