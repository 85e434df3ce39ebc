// GEMM dispatch: selects cuBLASLt or the fused kernel, and sets up the kernel's input norm and epilogue.

#include <algorithm>

#include "base/arithmetic.h"
#include "ops/cuda/cuda_backend.h"

namespace runnel::cuda {
namespace {

Epilogue to_epilogue(Activation activation) {
    if (activation == Activation::SwiGlu) return Epilogue::SwiGlu;
    return activation == Activation::Gelu ? Epilogue::Gelu : Epilogue::GeluTanh;
}

GemmInput make_gemm_input(MatmulInput x) {
    const auto [data, row_count, column_count] = x.rows;
    if (x.norm == nullptr) return {data, nullptr, row_count, column_count, column_count, 0};
    return {data, x.norm->weight.data(), row_count, column_count, column_count, x.norm->epsilon};
}

/// Returns the up projection, followed by the gate projection if the activation is SwiGLU.
std::vector<Projection> make_up_projections(const FeedForward& network, Rows up, Rows gate) {
    std::vector<Projection> projections{{network.up, up}};
    if (network.activation == Activation::SwiGlu) projections.push_back({*network.gate, gate});
    return projections;
}

}  // namespace

GemmArgs CudaBackend::make_gemm_args(MatmulInput x, std::span<const Projection> projections, Epilogue epilogue) {
    GemmArgs gemm{.x = make_gemm_input(x), .routes_per_input = 1, .epilogue = epilogue};
    if (GemmInput& input = gemm.x; input.column_count % columns_per_step != 0) {
        const Rows padded = padded_.resize(input.row_count, round_up(input.column_count, columns_per_step));
        input.stride = padded.column_count;
        launch_threads(kernel::copy_rows, static_cast<int64_t>(padded.size()),
                       {input.data, padded.data, input.row_count, input.column_count, input.stride, input.stride});
        input.data = padded.data;
    }
    for (const auto& [matrix, out, output_tiles] : projections) {
        const int tile_count = output_tiles.empty() ? ceil_div(matrix.row_count, weight_tile_rows)
                                                    : 2 * static_cast<int>(output_tiles.size());
        gemm.parts.at(gemm.part_count++) = {weights_.get_packed(matrix), out.data, stream_.stage_table(output_tiles),
                                            out.column_count, tile_count};
    }
    return gemm;
}

void CudaBackend::launch_gemm(GemmArgs gemm, const ExpertRouting* routing) {
    gemm.group_count = ceil_div(gemm.x.row_count, rows_per_group);
    if (routing != nullptr) {
        gemm.route_groups = routing->groups;
        gemm.group_count = routing->group_count;
        gemm.routes_per_input = routing->routes_per_input;
    }
    int64_t tile_count = gemm.parts[0].tile_count;
    if (gemm.epilogue == Epilogue::Store) tile_count += gemm.parts[1].tile_count + gemm.parts[2].tile_count;
    const int row_count = routing != nullptr ? routing->row_count : gemm.x.row_count;
    stream_.launch(row_count <= 8 ? kernel::gemm_8 : kernel::gemm_16, tile_count * gemm.group_count, gemm);
}

bool CudaBackend::can_use_blas(std::span<const Projection> projections) const {
    return std::ranges::all_of(projections, [this](const Projection& projection) {
        const auto& [matrix, out, output_tiles] = projection;
        return can_use_f16_activations(out.row_count) && matrix.type != BlockType::F32 && output_tiles.empty() &&
               out.column_count % 4 == 0 && to_device_pointer(out.data) % Blas::alignment == 0;
    });
}

/// Uses F16 for both operands, because BF16 activations would change log-probabilities by about 0.1.
void CudaBackend::launch_blas_gemm(ConvertArgs input, std::span<const Projection> projections, Epilogue epilogue) {
    const int column_count = round_up(input.x.column_count, columns_per_step);
    input.out_stride = column_count;
    input.out = f16_activations_.reserve(size_t{1} * input.x.row_count * column_count);
    stream_.launch(kernel::convert_to_f16, input.x.row_count, input);
    for (const auto& [matrix, out, output_tiles] : projections) {
        blas_->multiply({.weights = weights_.get_f16_weights(matrix),
                         .x = input.out,
                         .out = out.data,
                         .row_count = out.row_count,
                         .output_count = out.column_count,
                         .column_count = column_count,
                         .alpha_beta = {weights_.get_packed(matrix).scale, epilogue == Epilogue::Add ? 1.0F : 0.0F}});
        if (matrix.bias == nullptr) continue;
        launch_threads(kernel::add_bias, static_cast<int64_t>(out.size()),
                       {matrix.bias, out.data, out.row_count, out.column_count});
    }
}

void CudaBackend::project(MatmulInput x, std::initializer_list<Projection> projections) {
    if (can_use_blas(projections)) return launch_blas_gemm({make_gemm_input(x)}, projections, Epilogue::Store);
    launch_gemm(make_gemm_args(x, projections, Epilogue::Store));
}

void CudaBackend::add_projection(ConstRows x, const Matrix& matrix, Rows out) {
    const std::array projection{Projection{matrix, out}};
    if (can_use_blas(projection)) return launch_blas_gemm({make_gemm_input(x)}, projection, Epilogue::Add);
    launch_gemm(make_gemm_args(x, projection, Epilogue::Add));
}

/// Adds the result to `out`. With `routing`, writes one row of `out` per route instead.
void CudaBackend::launch_ffn(MatmulInput x, const FeedForward& network, Rows out, const ExpertRouting* routing) {
    const Rows hidden = hidden_.resize(out.row_count, network.up.row_count);
    const std::vector<Projection> up = make_up_projections(network, hidden, hidden);
    launch_gemm(make_gemm_args(x, up, to_epilogue(network.activation)), routing);
    const std::array down{Projection{network.down, out}};
    if (routing == nullptr) return launch_gemm(make_gemm_args(hidden, down, Epilogue::Add));
    const ExpertRouting down_routing{routing->groups, routing->group_count, routing->row_count, 1};
    launch_gemm(make_gemm_args(hidden, down, Epilogue::Store), &down_routing);
}

void CudaBackend::add_feed_forward(MatmulInput x, const FeedForward& network, Rows out) {
    const Rows up = hidden_.resize(out.row_count, network.up.row_count);
    const Rows gate = gates_.resize(out.row_count, network.up.row_count);
    const std::vector<Projection> up_projections = make_up_projections(network, up, gate);
    const std::array down{Projection{network.down, out}};
    if (!can_use_blas(up_projections) || !can_use_blas(down)) return launch_ffn(x, network, out, nullptr);
    launch_blas_gemm({make_gemm_input(x)}, up_projections, Epilogue::Store);
    launch_blas_gemm({.x = make_gemm_input(up),
                      .gate = up_projections.size() > 1 ? gate.data : nullptr,
                      .activation = to_epilogue(network.activation)},
                     down, Epilogue::Add);
}

/// Never uses cuBLASLt, because the routes stay on the device and near ties between router scores must not depend on
/// the batch size.
void CudaBackend::add_experts(MatmulInput x, const Router& router, const FeedForward& experts, Rows out) {
    const int expert_count = router.gate.row_count;
    if (out.row_count == 0) return;
    const Rows scores = router_scores_.resize(out.row_count, expert_count);
    launch_gemm(make_gemm_args(x, std::array{Projection{router.gate, scores}}, Epilogue::Store));

    const int route_count = out.row_count * router.top_k;
    const int max_group_count = std::min(route_count, expert_count + route_count / rows_per_group);
    RouteGroup* const groups = route_groups_.reserve(max_group_count);
    const Rows weights = route_weights_.resize(out.row_count, router.top_k);
    stream_.launch(
        kernel::route, 1,
        {scores.data, router.bias.data(), weights.data, route_choices_.reserve(size_t{2} * route_count), groups,
         max_group_count, out.row_count, expert_count, router.top_k, router.normalizes_weights ? 1 : 0, router.scale});

    const Rows results = expert_outputs_.resize(route_count, out.column_count);
    const ExpertRouting routing{groups, max_group_count, out.row_count, router.top_k};
    launch_ffn(x, experts, results, &routing);
    const auto value_count = static_cast<int64_t>(out.size());
    launch_threads(kernel::combine_experts, value_count,
                   {results.data, weights.data, out.data, value_count, out.column_count, router.top_k});
}

void CudaBackend::apply_gated_conv(MatmulInput x, const GatedConvolution& conv, std::span<const SequenceSlice> slices,
                                   Rows out) {
    const Rows gates = gates_.resize(out.row_count, 3 * out.column_count);
    const auto& [input, kernel_size, weights, ring] = conv;
    const RowMetadata* const metadata = metadata_.stage_rows(slices);
    const ConvolveArgs args{gates.data, weights.data(), metadata, out.data, ring, kernel_size, out.row_count};
    if (out.row_count > rows_per_group || out.column_count % weight_tile_rows != 0 || input.bias != nullptr) {
        project(x, {{input, gates}});
        return launch_threads(kernel::convolve, int64_t{out.row_count} * round_up(out.column_count, threads_per_block),
                              args);
    }
    // Splits the projection into the parts B, C and v, so that one block computes all three for its channels.
    GemmArgs gemm = make_gemm_args(x, std::array{Projection{input, gates}}, Epilogue::Convolve);
    const GemmPart full_matrix = gemm.parts[0];
    gemm.convolution = args;
    gemm.part_count = 3;
    for (int i = 0; i < 3; ++i) {
        GemmPart& part = gemm.parts[i] = full_matrix;
        part.tile_count = out.column_count / weight_tile_rows;
        part.matrix.data += full_matrix.matrix.get_tile_bytes() * part.tile_count * i;
        part.out += i * out.column_count;
    }
    launch_gemm(gemm);
}

}  // namespace runnel::cuda
