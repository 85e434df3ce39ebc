#pragma once

#include <string_view>
#include <vector>

#include "jinja/value.h"

namespace runnel::jinja {

struct Token {
    enum class Kind : char { data, delimiter, name, symbol, literal, end };

    Kind kind = Kind::end;
    int line = 0;
    Value value;  ///< a literal's value; otherwise the token's text
};

/// Returns the tokens of `source`, the last of kind `end`. Drops comments and applies `trim_blocks` and
/// `lstrip_blocks`. Updates `line` as it advances, so that the caller can locate an Error.
std::vector<Token> tokenize(std::string_view source, int& line);

}  // namespace runnel::jinja
