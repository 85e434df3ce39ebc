#include "convert/output_file.h"

#include "base/error.h"
#include "base/file.h"

namespace runnel {
namespace {

std::filesystem::path check_output_path(const std::filesystem::path& path, bool overwrite) {
    std::error_code error;
    const std::filesystem::file_status status = std::filesystem::status(path, error);
    if (status.type() == std::filesystem::file_type::not_found && path.has_filename()) return path;
    if (error) throw_error("cannot write {}: {}", path.string(), error.message());
    if (!std::filesystem::is_regular_file(status))
        throw_error("cannot write {}: it is not a regular file", path.string());
    if (!overwrite) throw_error("{} already exists; add --force to replace it", path.string());
    return path;
}

}  // namespace

OutputFile::OutputFile(const std::filesystem::path& path, bool overwrite)
    : File(check_output_path(path, overwrite), Mode::Temporary), overwrite_(overwrite) {}

void OutputFile::reserve(uint64_t size) {
    std::error_code space_error;
    const std::filesystem::space_info space = std::filesystem::space(get_path().parent_path() / ".", space_error);
    if ((!space_error && space.capacity > 0 && size > space.free) || !allocate(size)) {
        throw_error("not enough disk space for {}: it needs {}, and {} is free", get_path().string(),
                    format_bytes(size), format_bytes(space.available));
    }
}

void OutputFile::commit() {
    check_output_path(get_path(), overwrite_);  // another process may have created the path
    File::commit();
}

}  // namespace runnel
