#include "batch/result_order.h"

#include <algorithm>
#include <deque>
#include <vector>

#include "base/error.h"
#include "batch/result.h"

namespace runnel::batch {
namespace {

struct ResultRange {
    int64_t index;
    uint64_t start;
    uint64_t end;
};

std::deque<ResultRange> scan_result_ranges(const InputFile& file) {
    std::deque<ResultRange> results;  // grows without copying, unlike a vector
    for (LineReader reader(file); const std::optional<Line> line = reader.read_next();) {
        const std::optional<ResultId> id = parse_result_id(line->text);
        if (!id) throw_error("another program has changed line {} of {}", line->number, file.get_path().string());
        results.push_back({id->index, line->start, line->end});
    }
    return results;
}

}  // namespace

void sort_results(const std::filesystem::path& path) {
    const InputFile file(std::filesystem::canonical(path));  // preserves a symbolic link
    std::deque<ResultRange> results = scan_result_ranges(file);
    if (std::ranges::is_sorted(results, {}, &ResultRange::index)) return;
    std::ranges::sort(results, {}, &ResultRange::index);

    constexpr uint64_t buffer_bytes = 1 << 20;
    os::File sorted(file.get_path(), os::File::Mode::Temporary);
    uint64_t output_size = 0;
    std::vector<std::byte> buffer;
    for (const ResultRange& result : results) {
        for (uint64_t offset = result.start; offset < result.end; offset += buffer.size()) {
            buffer.resize(std::min(buffer_bytes, result.end - offset));
            file.read(offset, buffer);
            sorted.write(output_size, buffer);
            output_size += buffer.size();
        }
    }
    sorted.flush();
    const std::filesystem::perms permissions = std::filesystem::status(file.get_path()).permissions();
    sorted.commit();
    std::error_code ignored_error;  // FAT has no permissions
    std::filesystem::permissions(file.get_path(), permissions, ignored_error);
}

}  // namespace runnel::batch
