#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "hub/http_client.h"
#include "hub/hub.h"
#include "hub/retry.h"

namespace runnel::hub {

struct RemoteFile {
    std::string path;
    int64_t size = 0;
    std::string hash;  ///< hex SHA-256 of the content for an LFS file, else git's blob SHA-1
};

/// A request for the commit or the file list received no response.
class UnreachableError : public Error {
public:
    using Error::Error;
};

struct Timeouts {
    std::chrono::seconds total_backoff;  ///< limits the sum of the retry delays of one request
    std::chrono::seconds page_request;   ///< limits the request for one page of the API
};

/// The main branch of a repository on the Hub.
class Remote {
public:
    /// Fetches the commit hash and the file list.
    Remote(std::string repository, const Settings& settings, Timeouts timeouts);

    const std::string& get_commit() const { return commit_; }
    std::vector<std::string> list_paths() const;

    /// `path` must be in list_paths(). Throws Error if the file is gated or its path, size or hash is invalid.
    const RemoteFile& get_file(const std::string& path) const;

    using DataCallback = std::function<void(int64_t offset, std::string_view bytes)>;

    /// Streams `file` to `on_data` from `first_byte`, or from offset 0 if the server ignores the range. Throws
    /// NetworkError if a retry may succeed.
    void download(const RemoteFile& file, int64_t first_byte, const DataCallback& on_data);

    /// Returns the first `byte_count` bytes of `file`, or all of a shorter file.
    std::string read_prefix(const RemoteFile& file, size_t byte_count);

    Backoff make_backoff() const { return {timeouts_.total_backoff, settings_.log, settings_.stop}; }

private:
    struct Page;

    /// Adds the bearer token if the URL has the endpoint's origin. Throws Error unless the status is 2xx.
    HttpGetResponse send_request(HttpGetRequest request, const BodyCallback& on_data);
    std::string get_access_hint() const;
    Page fetch_page(const std::string& url);
    void fetch_file_list();
    std::string make_file_url(const RemoteFile& file) const;

    std::string repository_;
    const Settings& settings_;
    Timeouts timeouts_;
    bool is_token_rejected_ = false;
    std::string commit_;
    std::map<std::string, RemoteFile> files_;
};

}  // namespace runnel::hub
