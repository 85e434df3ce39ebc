// Usage: vision_driver MMPROJ_OR_DIR < IMAGE
// Writes the embeddings of every image tile.

#include "base/file.h"
#include "image/decode.h"
#include "image/tiling.h"
#include "models/driver.h"
#include "models/vision_tower.h"

namespace runnel {
namespace {

void run_vision_tower(Backend& backend, const std::filesystem::path& path) {
    const Checkpoint checkpoint = is_directory(path) ? open_hf_vision_checkpoint(path).value() : open_checkpoint(path);
    WeightLoader loader(checkpoint, &backend, {});
    VisionTower tower(backend, load_vision_weights(loader));
    const Image image = decode_image(read_file("/dev/stdin", size_t{1} << 28));
    for (const auto& tile : tile_image(image, read_tiling_options(checkpoint, /*text_vocabulary_size=*/0)).tiles) {
        OwnedRows embeddings;
        EncoderTask task = tower.encode_tile(tile, {}, embeddings);
        while (!task.is_finished()) task.run_step();
        if (task.get_failure()) std::rethrow_exception(task.get_failure());
        write_floats({backend.download_rows(embeddings.rows).data, embeddings.rows.size()});
    }
}

}  // namespace
}  // namespace runnel

int main(int argc, char** argv) {
    using namespace runnel;
    return run_driver(argc, argv, [](Backend& backend, const std::vector<std::string>& arguments) {
        run_vision_tower(backend, arguments.at(0));
    });
}
