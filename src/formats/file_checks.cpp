#include "formats/file_checks.h"

#include <algorithm>
#include <format>
#include <string>

#include "base/error.h"
#include "base/file.h"

namespace runnel {
namespace {

std::string read_file_prefix(const InputFile& file) {
    std::string prefix(std::min<uint64_t>(file.size(), 256), '\0');
    file.read(0, std::as_writable_bytes(std::span(prefix)));
    return prefix;
}

/// Returns why a file that starts with `prefix` looks like a failed download, or an empty string if it does not.
std::string_view diagnose_failed_download(std::string_view prefix) {
    if (prefix.empty()) return "it is empty; download it again";
    if (prefix.find_first_not_of('\0') == std::string_view::npos)
        return "it starts with zeros, as an incomplete download does; download it again";
    if (prefix.contains('\0')) return {};
    if (prefix.starts_with("version https://git-lfs"))
        return "it is a Git LFS pointer; run `git lfs pull`, or download the file itself";
    prefix.remove_prefix(std::min(prefix.size(), prefix.find_first_not_of(" \t\r\n\xEF\xBB\xBF")));
    if (prefix.starts_with('<')) return "it is an HTML page; download the file's /resolve/ URL, not its /blob/ page";
    for (const std::string_view response : {"{\"error\"", "Entry not found", "Repository not found", "Invalid username",
                                            "Access to model", "Found. Redirecting", "Temporary Redirect"}) {
        if (prefix.starts_with(response)) return "it is a web server's message; check the URL and download it again";
    }
    return {};
}

}  // namespace

bool is_present(const std::filesystem::path& path) {
    std::error_code ignored_error;
    return std::filesystem::exists(std::filesystem::symlink_status(path, ignored_error));
}

bool is_base_name(const std::string& name) {
    const std::filesystem::path path(name);
    return !path.has_parent_path() && !path.has_root_path();
}

void reject_failed_download(const InputFile& file, std::string_view expected) {
    const std::string_view cause = diagnose_failed_download(read_file_prefix(file));
    if (!cause.empty()) throw_error("{} is not {}: {}", file.get_path().string(), expected, cause);
}

void throw_not_gguf(const InputFile& file) {
    reject_failed_download(file, "a GGUF file");
    const std::string prefix = read_file_prefix(file);
    const std::string directory = std::filesystem::absolute(file.get_path()).parent_path().string();
    std::string cause = "it does not start with the bytes \"GGUF\"";
    if (std::string_view("GGUF").starts_with(prefix)) {
        cause = "it is truncated; download it again";
    } else if (prefix.size() > 9 && prefix[7] == '\0' && prefix[8] == '{') {
        cause = std::format("it is a safetensors file; specify its directory, {}, instead", directory);
    } else if (prefix.starts_with('{')) {
        cause = std::format("it is JSON; for a Hugging Face model specify its directory, {}, instead", directory);
    } else if (prefix.starts_with("PK\3\4")) {
        cause = "it is a ZIP archive or a PyTorch pickle; only GGUF and safetensors weights are read";
    } else if (prefix.starts_with("lmgg") || prefix.starts_with("tjgg") || prefix.starts_with("fmgg")) {
        cause = "it is in the GGML format that GGUF replaced";
    }
    throw_error("{} is not a GGUF file: {}", file.get_path().string(), cause);
}

}  // namespace runnel
