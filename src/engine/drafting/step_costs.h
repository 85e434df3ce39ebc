#pragma once

#include <cstdint>
#include <vector>

namespace runnel {

/// Estimates forward pass time by row count. Measurements expire, because cost varies with context length and load.
class StepCosts {
public:
    void record(int row_count, double seconds);
    bool is_measured(int row_count) const;
    bool empty() const { return measurements_.empty(); }

    /// Interpolates linearly between measurements. Extrapolates optimistically, so that unmeasured sizes get tried.
    double estimate_seconds(int row_count) const;

private:
    struct Measurement {
        int row_count;
        double seconds;
        int64_t step;
    };

    std::vector<Measurement> measurements_;  ///< sorted by row_count
    int64_t step_count_ = 0;
};

}  // namespace runnel
