// Factor the Hessian as H = L D L', with L unit lower triangular. The loss of a row of errors e is then the sum over k
// of D[k] (e L)[k]^2, and term k depends only on columns >= k. So columns are rounded from last to first, each to the
// representable value nearest to the one that zeroes its term. This equals GPTQ without inverting H.

#include "convert/gptq.h"

#include <algorithm>
#include <atomic>
#include <numeric>

#include <Eigen/Cholesky>

#include "base/arithmetic.h"
#include "formats/block_search.h"

namespace runnel {
namespace {

using Eigen::ArrayXf;
using Eigen::ArrayXXf;
using Eigen::MatrixXf;

/// Sorts columns by ascending Hessian diagonal, so that the largest are rounded first, while many columns remain to
/// compensate. A block's columns stay adjacent, so that its scales can be chosen just before it is rounded.
std::vector<int> order_columns(const ArrayXf& diagonal, int block_size) {
    const int column_count = static_cast<int>(diagonal.size());
    const ArrayXf block_maxima = diagonal.reshaped(block_size, column_count / block_size).colwise().maxCoeff();
    std::vector<int> columns(column_count);
    std::iota(columns.begin(), columns.end(), 0);
    std::ranges::sort(columns, {}, [&](int column) {
        return std::tuple(block_maxima[column / block_size], column / block_size, diagonal[column], column);
    });
    return columns;
}

/// The factorization L D L' of the Hessian, permuted by `column_order`.
struct LdlFactors {
    std::vector<int> column_order;
    MatrixXf lower;  ///< L; only the part below the diagonal is used
    ArrayXf pivots;  ///< the diagonal of D
};

/// Damping is relative to each diagonal element, so that a few outlier inputs do not dominate, and grows as the token
/// count shrinks. `diagonal_floor` handles columns whose input was always zero.
LdlFactors factorize(const Hessian& inputs, int column_count, int block_size) {
    const auto matrix = Eigen::Map<const MatrixXf>(inputs.values.data(), column_count, column_count).transpose();
    const float scale = std::max(matrix.diagonal().maxCoeff(), 1e-30F);
    const ArrayXf diagonal = matrix.diagonal() / scale;
    const float diagonal_floor = 1e-4F * diagonal.mean() + 1e-12F;
    LdlFactors factors{order_columns(diagonal, block_size), MatrixXf(column_count, column_count)};
    const std::vector<int>& order = factors.column_order;
    MatrixXf& lower = factors.lower;
    const float columns_per_token = static_cast<float>(column_count) / static_cast<float>(inputs.token_count);
    for (float damping = 0.01F + columns_per_token / 2;; damping *= 10) {
        for (int j = 0; j < column_count; ++j) {
            lower(j, j) = diagonal[order[j]] * (1 + damping) + diagonal_floor;
            for (int i = j + 1; i < column_count; ++i)
                lower(i, j) = matrix(std::max(order[i], order[j]), std::min(order[i], order[j])) / scale;
        }
        if (Eigen::LLT<Eigen::Ref<MatrixXf>>(lower).info() == Eigen::Success) break;
    }
    factors.pivots = lower.diagonal().array().square();
    for (int j = 0; j < column_count; ++j) lower.col(j).tail(column_count - j) /= float{lower(j, j)};
    return factors;
}

/// Quantizes a group of matrix rows. Column indices refer to LdlFactors::column_order.
class RowTile {
public:
    RowTile(const Tensor& rows, BlockType type, const LdlFactors& factors)
        : type_(type), block_size_(get_block_info(type).block_size), factors_(factors), fitted_(rows.count_rows()) {
        MatrixXf original(rows.count_columns(), rows.count_rows());
        rows.read_floats(0, rows.count_rows(), original.data());
        weights_.resize(rows.count_rows(), rows.count_columns());
        for (int k = 0; k < rows.count_columns(); ++k) weights_.col(k) = original.row(factors.column_order[k]);
    }

    /// Propagates errors with one large matmul per panel of columns, then one small matmul per block.
    void quantize(std::byte* blocks) {
        constexpr int panel_size = 256;
        const int column_count = static_cast<int>(weights_.cols());
        const size_t row_bytes = get_stored_size(type_, column_count);
        for (int end = column_count; end > 0; end -= panel_size) {
            const int start = std::max(end - panel_size, 0);
            const MatrixXf panel_corrections = propagate_errors(end, column_count, start, end - start);
            for (int first = end - block_size_; first >= start; first -= block_size_) {
                quantize_block(first, panel_corrections.middleCols(first - start, block_size_) +
                                          propagate_errors(first + block_size_, end, first, block_size_));
                std::byte* const out =
                    blocks + get_stored_size(type_, factors_.column_order[first] / block_size_ * block_size_);
                for (size_t row = 0; row < fitted_.size(); ++row)
                    pack_block(type_, fitted_[row], out + row * row_bytes);
            }
        }
    }

private:
    /// Returns the corrections that the errors of columns [from, to) add to columns [first, first + count).
    MatrixXf propagate_errors(int from, int to, int first, int count) const {
        return weights_.middleCols(from, to - from) * factors_.lower.block(from, first, to - from, count);
    }

    int get_index_in_block(int column) const { return factors_.column_order[column] % block_size_; }

    /// Fits the scales of the block at column `first` to its optimal unquantized values.
    void fit_scales(int first, const MatrixXf& corrections) {
        const auto block_factor =
            factors_.lower.block(first, first, block_size_, block_size_).triangularView<Eigen::UnitLower>();
        const MatrixXf ideal =
            weights_.middleCols(first, block_size_) + block_factor.solve<Eigen::OnTheRight>(corrections);
        MatrixXf values(block_size_, ideal.rows());
        ArrayXf importance(block_size_);
        for (int k = 0; k < block_size_; ++k) {
            values.row(get_index_in_block(first + k)) = ideal.col(k);
            importance[get_index_in_block(first + k)] = factors_.pivots[first + k];
        }
        fit_blocks(type_, std::span(values.data(), values.size()), std::span(importance.data(), block_size_), fitted_);
    }

    /// `corrections` is the propagated error of all later blocks.
    void quantize_block(int first, const MatrixXf& corrections) {
        fit_scales(first, corrections);
        const CodeRange range = get_code_range(type_);
        const auto gather_per_group = [&](auto member) -> ArrayXXf {
            return ArrayXXf::NullaryExpr(weights_.rows(), block_size_ / range.group_size, [&](auto row, auto group) {
                return (fitted_[row].*member)(static_cast<int>(group));
            });
        };
        const ArrayXXf scales = gather_per_group(&FittedBlock::get_scale);
        const ArrayXXf offsets = gather_per_group(&FittedBlock::get_offset);
        const ArrayXXf inverse_scales = (scales != 0).select(scales.inverse(), 0);
        Eigen::VectorXf target;
        ArrayXf codes;
        for (int column = first + block_size_ - 1, done_count = 0; column >= first; --column, ++done_count) {
            const int index = get_index_in_block(column);
            const int group = index / range.group_size;
            target = weights_.col(column) + corrections.col(column - first);
            target.noalias() += weights_.middleCols(column + 1, done_count) *
                                factors_.lower.col(column).segment(column + 1, done_count);
            codes = ((target.array() + offsets.col(group)) * inverse_scales.col(group))
                        .rint()
                        .max(range.min_code)
                        .min(range.max_code);
            weights_.col(column).array() -= codes * scales.col(group) - offsets.col(group);
            for (int row = 0; row < codes.size(); ++row)
                fitted_[row].codes[index] = static_cast<int>(codes[row]) - range.min_code;
        }
    }

    BlockType type_;
    int block_size_;
    const LdlFactors& factors_;
    MatrixXf weights_;                 ///< [row][column]; a quantized column holds its rounding errors
    std::vector<FittedBlock> fitted_;  ///< each row's current block
};

}  // namespace

void quantize_gptq(const Tensor& matrix, BlockType type, const Hessian& hessian, ThreadPool& pool,
                   const std::function<void(double)>& on_progress, std::byte* blocks) {
    constexpr int64_t rows_per_tile = 64;
    const LdlFactors factors =
        factorize(hessian, static_cast<int>(matrix.count_columns()), get_block_info(type).block_size);
    const int tile_count = static_cast<int>(ceil_div(matrix.count_rows(), rows_per_tile));
    std::atomic<int> done_count = 0;
    pool.parallel_for(tile_count, [&](int tile, int thread) {
        if (thread == 0) on_progress(1.0 * done_count / tile_count);
        const int64_t first_row = tile * rows_per_tile;
        RowTile(slice_rows(matrix, first_row, std::min(rows_per_tile, matrix.count_rows() - first_row)), type, factors)
            .quantize(blocks + first_row * get_stored_size(type, matrix.count_columns()));
        ++done_count;
    });
}

}  // namespace runnel
