#include "batch/result_file.h"

#include <format>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "batch/result_order.h"

namespace runnel::batch {
namespace {

namespace fs = std::filesystem;

fs::path validate_output_path(const fs::path& path, const InputFile& requests) {
    std::error_code ignored_error;  // opening the file reports errors
    if (!fs::exists(path, ignored_error)) return path;
    if (!fs::is_regular_file(path)) throw_error("cannot write {}: it is not a regular file", path.string());
    if (fs::equivalent(path, requests.get_path()))
        throw_error("{} is the input itself; name another output", path.string());
    return path;
}

}  // namespace

ResultFile::ResultFile(const fs::path& path, const InputFile& requests, const Fingerprint& fingerprint)
    : file_(validate_output_path(path, requests), os::File::Mode::Write), fingerprint_(fingerprint) {
    file_.lock([&path] { throw_error("another run is writing {}", path.string()); });
    load_previous_results(requests);
}

void ResultFile::load_previous_results(const InputFile& requests) {
    const InputFile file(file_.get_path());
    LineReader result_lines(file);
    LineReader request_lines(requests);
    const auto reject_line = [&](const Line& line, std::string_view reason) {
        throw_error(
            "cannot add the results of {} to {}, whose line {} {}; name another output, or remove what does not belong",
            requests.get_path().string(), file.get_path().string(), line.number, reason);
    };

    size_ = file.size();
    counts_ = {};
    max_previous_index_ = 0;
    missing_.clear();
    bool needs_newline = false;
    while (const std::optional<Line> line = result_lines.read_next()) {
        const std::optional<ResultId> id = parse_result_id(line->text);
        const bool is_complete = id && (line->is_truncated ? line->has_terminator : Json::accept(line->text));
        const bool is_partial = !is_complete && !line->has_terminator && (id || is_truncated_result_id(line->text));
        if (!is_complete && !is_partial)
            reject_line(*line, "is not a result as this version of `runnel batch` writes it");
        const std::string mismatch = id ? find_mismatch(*id, request_lines) : "";
        if (!mismatch.empty()) reject_line(*line, mismatch);
        if (is_complete) {
            missing_.erase(id->index);
            count_result(!line->is_truncated && is_error_result(line->text));
            needs_newline = !line->has_terminator;
        } else {
            size_ = line->start;
        }
    }
    counts_.request_count = max_previous_index_;
    while (request_lines.read_next()) ++counts_.request_count;

    if (size_ < file.size()) fs::resize_file(file.get_path(), size_);
    if (needs_newline) write_text("\n");
    is_verified_ = true;
}

std::string ResultFile::find_mismatch(const ResultId& id, LineReader& requests) {
    while (max_previous_index_ < id.index) {
        const std::optional<Line> request = requests.read_next();
        if (!request) return std::format("answers request {}, but there are only {}", id.index, max_previous_index_);
        max_previous_index_ = request->index;
        missing_[request->index] = compute_line_checksum(*request);
    }
    const auto it = missing_.find(id.index);
    if (it == missing_.end()) return std::format("answers request {} a second time", id.index);
    if (it->second != id.request_checksum) return std::format("answers something other than request {}", id.index);
    if (id.model_fingerprint != (id.settings ? fingerprint_.model : fingerprint_.sampled_model)) {
        return "comes from another model, mmproj or adapter";
    }
    if (id.settings && id.settings != fingerprint_.settings) {
        return "was generated with other settings (a flag, a variable or a file that one of them names)";
    }
    return "";
}

void ResultFile::append(const Line& request, LineResponse response) {
    const ResultLine result = make_result(request, fingerprint_, std::move(response));
    check_file_size();
    is_verified_ = false;
    write_text(result.text);
    count_result(!result.error.empty());
    if (first_error_.empty()) first_error_ = result.error;
}

void ResultFile::check_file_size() const {
    if (const uint64_t size = InputFile(file_.get_path()).size(); size != size_) {
        throw_error("another process has replaced or modified {}: it has {} bytes; expected {}",
                    file_.get_path().string(), size, size_);
    }
}

void ResultFile::count_result(bool is_error) {
    ++counts_.result_count;
    counts_.error_count += is_error ? 1 : 0;
}

void ResultFile::write_text(std::string_view text) {
    file_.write(size_, std::as_bytes(std::span(text)));
    size_ += text.size();
}

void ResultFile::finalize(const fs::path& requests_path) {
    file_.flush();
    check_file_size();
    if (!is_verified_) load_previous_results(InputFile(requests_path));
    if (!counts_.is_complete()) {
        throw_error("{} or {} changed during the run: {} of {} requests have a result; run the command again",
                    requests_path.string(), file_.get_path().string(), counts_.result_count, counts_.request_count);
    }
    sort_results(file_.get_path());
}

}  // namespace runnel::batch
