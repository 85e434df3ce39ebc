#include "grammar/expression.h"

#include <algorithm>
#include <utility>

namespace runnel::grammar {

CodePointSet merge_ranges(CodePointSet ranges) {
    std::sort(ranges.begin(), ranges.end(), [](CodePointRange a, CodePointRange b) { return a.first < b.first; });
    CodePointSet disjoint;
    for (const CodePointRange range : ranges) {
        if (disjoint.empty() || range.first > disjoint.back().last + 1) disjoint.push_back(range);
        disjoint.back().last = std::max(disjoint.back().last, range.last);
    }
    return disjoint;
}

CodePointSet invert_ranges(CodePointSet ranges) {
    CodePointSet gaps;
    char32_t first_uncovered = 0;
    for (const CodePointRange range : merge_ranges(std::move(ranges))) {
        if (first_uncovered < range.first) gaps.push_back({first_uncovered, range.first - 1});
        first_uncovered = range.last + 1;
    }
    if (first_uncovered <= max_code_point) gaps.push_back({first_uncovered, max_code_point});
    return gaps;
}

}  // namespace runnel::grammar
