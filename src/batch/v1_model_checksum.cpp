#include "batch/v1_model_checksum.h"

#include <algorithm>
#include <set>
#include <vector>

#include <boost/crc.hpp>

#include "base/file.h"

namespace runnel::batch {
namespace {

std::set<std::filesystem::path> list_weight_files(const std::filesystem::path& model) {
    if (!std::filesystem::is_directory(model)) return {model};
    std::set<std::filesystem::path> files;
    for (const auto& entry : std::filesystem::directory_iterator(model)) {
        if (entry.path().extension() == ".safetensors" && entry.is_regular_file()) files.insert(entry.path());
    }
    return files;
}

void hash_samples(boost::crc_32_type& crc, const std::filesystem::path& model) {
    constexpr uint64_t sample_count = 1024;  // enough to hit the few matrices that a small LoRA changes
    constexpr uint64_t sample_bytes = 256;
    std::vector<std::byte> sample;
    for (const std::filesystem::path& path : list_weight_files(model)) {
        const InputFile file(path);
        for (uint64_t i = 0; i < sample_count; ++i) {
            const uint64_t start = file.size() / sample_count * i;
            sample.resize(std::min(sample_bytes, file.size() - start));
            file.read(start, sample);
            crc.process_bytes(sample.data(), sample.size());
        }
    }
}

}  // namespace

uint32_t compute_v1_model_checksum(const ModelFiles& files) {
    boost::crc_32_type crc;
    hash_samples(crc, files.model);
    for (const AdapterConfig& adapter : files.adapters) {
        hash_samples(crc, adapter.path);
        crc.process_bytes(&adapter.scale, sizeof adapter.scale);
    }
    return crc.checksum();
}

}  // namespace runnel::batch
