#include "ops/cuda/cuda_backend.h"

namespace runnel::cuda {

void CudaBackend::dequantize(const Matrix& table, const int32_t* ids, Rows out) {
    const PackedMatrix matrix = weights_.get_packed(table);
    launch_threads(kernel::dequantize_rows, int64_t{4} * out.row_count * matrix.step_count,
                   {matrix, ids, out.data, /*f16_out=*/nullptr, out.row_count, out.column_count});
}

void CudaBackend::apply_rms_norm(ConstRows x, const RmsNorm& norm, Rows out) {
    stream_.launch(kernel::normalize, static_cast<int64_t>(x.size() / norm.weight.size()),
                   {x.data, norm.weight.data(), nullptr, out.data, static_cast<int>(norm.weight.size()), norm.epsilon});
}

void CudaBackend::add_rms_norm(ConstRows x, const RmsNorm& norm, Rows out) {
    stream_.launch(kernel::normalize, x.row_count,
                   {x.data, norm.weight.data(), nullptr, out.data, x.column_count, norm.epsilon, 1});
}

void CudaBackend::apply_layer_norm(ConstRows x, const LayerNorm& norm, Rows out) {
    stream_.launch(kernel::normalize, x.row_count,
                   {x.data, norm.weight.data(), norm.bias.data(), out.data, x.column_count, norm.epsilon});
}

void CudaBackend::apply_gated_conv2d(ConstRows gates, int grid_width, const Conv2dKernel& kernel, int first_patch,
                                     Rows out) {
    launch_threads(kernel::convolve_grid, static_cast<int64_t>(out.size()),
                   {gates.data, kernel.weights.data(), out.data, first_patch, out.row_count, grid_width,
                    gates.row_count / grid_width, kernel.size, out.column_count});
}

void CudaBackend::apply_head_gates(Rows x, ConstRows gates) {
    const auto count = static_cast<int64_t>(x.size());
    launch_threads(kernel::gate_heads, count, {x.data, gates.data, count, x.column_count / gates.column_count});
}

void CudaBackend::clear_rows(Rows x) {
    launch_threads(kernel::copy_rows, static_cast<int64_t>(x.size()),
                   {nullptr, x.data, x.row_count, 0, x.column_count, x.column_count});
}

void CudaBackend::copy_rows(ConstRows x, Rows out, int first_column) {
    launch_threads(kernel::copy_rows, static_cast<int64_t>(x.size()),
                   {x.data, out.data + first_column, x.row_count, x.column_count, x.column_count, out.column_count});
}

void CudaBackend::move_rows(Rows x, int source_row, int row_count, int destination_row) {
    if (source_row != destination_row && row_count > 0)
        launch_threads(kernel::move_rows, x.column_count,
                       {x[source_row].data(), x[destination_row].data(), row_count, x.column_count});
}

/// Passes each token to the next kernel in device memory, so all chains need only one synchronization. The Markov bias
/// is applied to every output tile, which on a GPU is cheaper than selecting the best tiles first.
void CudaBackend::select_drafts(Rows logits, std::span<const DraftChain> chains, const DraftSelection& selection,
                                std::vector<TokenId>& drafts) {
    // Each chain has a slot for the preceding token and one per draft token, in the format of ArgmaxArgs::best.
    std::vector<unsigned long long> slots;
    for (const DraftChain& chain : chains) {
        slots.push_back(chain.previous_token);
        slots.resize(slots.size() + chain.row_count);
    }
    const std::span<const std::byte> slot_bytes = std::as_bytes(std::span(slots));
    auto* const staged = reinterpret_cast<unsigned long long*>(stream_.stage_writable(slot_bytes));
    const int* const output_tiles = stream_.stage_table(selection.output_tiles);
    const auto tile_count = static_cast<int>(selection.output_tiles.size());
    unsigned long long* previous = staged;
    for (const DraftChain& chain : chains) {
        for (int i = 0; i < chain.row_count; ++i, ++previous) {
            const Rows row = logits.slice(chain.first_row + i, 1);
            if (const MarkovHead* const head = selection.markov_head) {
                const Rows input = markov_input_.resize(1, head->input.column_count);
                dequantize(head->input, reinterpret_cast<const int32_t*>(previous), input);
                const std::array projection{Projection{head->output, row, selection.output_tiles}};
                launch_gemm(make_gemm_args(input, projection, Epilogue::Add));
            }
            launch_threads(
                kernel::find_argmax, int64_t{tile_count} * warp_size,
                {row.data, output_tiles, selection.token_ids.data(), previous + 1, tile_count, row.column_count});
        }
        ++previous;
    }
    stream_.download(slots.data(), staged, slot_bytes.size());

    drafts.clear();
    auto slot = slots.begin();
    for (const DraftChain& chain : chains) {
        for (int i = 0; i < chain.row_count; ++i) drafts.push_back(static_cast<TokenId>(*++slot));
        ++slot;
    }
}

}  // namespace runnel::cuda
