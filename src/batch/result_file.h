#pragma once

#include <map>

#include "batch/result.h"

namespace runnel::batch {

struct ResultCounts {
    int64_t request_count = 0;
    int64_t result_count = 0;
    int64_t error_count = 0;  ///< included in result_count

    bool is_complete() const { return result_count == request_count; }
};

/// The output file of a batch, which is also its only persistent state. Each result is appended when it completes, so a
/// crash leaves at most a partial last line. Memory use grows only with the results that previous runs skipped.
class ResultFile {
public:
    /// Creates the file, or opens an existing one and truncates a partial last line. Throws Error without modifying the
    /// file if another run has locked it, or if it contains anything but results of `requests` with `fingerprint`.
    ResultFile(const std::filesystem::path& path, const InputFile& requests, const Fingerprint& fingerprint);

    bool has_previous_result(int64_t index) const { return index <= max_previous_index_ && !missing_.contains(index); }
    const ResultCounts& get_counts() const { return counts_; }
    /// Returns the first error message among the results of this run, or an empty string.
    const std::string& get_first_error() const { return first_error_; }

    /// Throws Error if another process has changed the file. Must not be called again after an Error.
    void append(const Line& request, LineResponse response);
    /// Flushes the file to disk and sorts the results into input order. Reopens the output path and `requests_path`,
    /// and throws Error unless every request has a result.
    void finalize(const std::filesystem::path& requests_path);

private:
    void load_previous_results(const InputFile& requests);
    /// Returns why `id` is invalid, or "". Advances `requests` to id.index and adds each line to missing_.
    std::string find_mismatch(const ResultId& id, LineReader& requests);
    void check_file_size() const;
    void count_result(bool is_error);
    void write_text(std::string_view text);

    os::File file_;
    Fingerprint fingerprint_;
    uint64_t size_ = 0;
    bool is_verified_ = false;  ///< whether load_previous_results() has read every result
    ResultCounts counts_;
    std::string first_error_;
    int64_t max_previous_index_ = 0;  ///< highest index that previous runs wrote
    /// The checksum and settings hash of each lower index without a result.
    std::map<int64_t, std::pair<uint32_t, uint32_t>> missing_;
};

}  // namespace runnel::batch
