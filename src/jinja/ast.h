#pragma once

#include <vector>

#include "jinja/builtins.h"
#include "jinja/operators.h"
#include "jinja/value.h"

namespace runnel::jinja {

struct Expression {
    enum class Kind : char {
        literal,               ///< `value`
        variable,              ///< the name is `value`
        list,                  ///< items
        tuple,                 ///< items
        mapping,               ///< key, value, key, value...
        attribute,             ///< object; the name is `value`
        item,                  ///< object, key
        slice,                 ///< object, start, stop, step
        call,                  ///< function, arguments
        filter,                ///< subject, arguments; calls `builtin`, whose name is `value`
        test,                  ///< subject, arguments; calls `builtin`, whose name is `value`
        keyword_argument,      ///< `value`=operand
        star_argument,         ///< *operand
        double_star_argument,  ///< **operand
        negation,              ///< operand
        logical_not,           ///< operand
        logical_and,           ///< left, right
        logical_or,            ///< left, right
        arithmetic,            ///< operands, combined left to right by `operators`
        comparison,            ///< operands, each compared with the next by `operators`
        conditional,           ///< result if true, condition, result if false
    };

    Kind kind = Kind::literal;
    int line = 0;
    int depth = 0;
    Value value;
    std::vector<Expression> operands;  ///< listed for each Kind above
    std::vector<BinaryOperator> operators;
    Builtin builtin = nullptr;  ///< null if unknown; inside a conditional, that is an error only when evaluated
};

/// The variable that holds the rendered body of a `{% filter %}` or `{% set %}` block. Templates cannot name it.
constexpr const char* captured_body_name = "(body)";

struct Statement;
using Block = std::vector<Statement>;

struct Statement {
    enum class Kind : char {
        output,      ///< expression
        branch,      ///< one condition per block, except for a final `else` block
        loop,        ///< target, items, optional condition; body, `else` block
        assignment,  ///< target, value
        capture,     ///< filters, optional target (without one, the result is output); body
        with,        ///< target, value, target, value...; body
        macro,       ///< name, then per parameter a variable, or a keyword_argument if it has a default; body
        call_block,  ///< call, then parameters as for a macro; body
        break_loop,
        continue_loop,
    };

    Kind kind = Kind::output;
    std::vector<Expression> expressions;  ///< listed for each Kind above, before the semicolon
    std::vector<Block> blocks;            ///< listed after the semicolon
    bool is_recursive = false;            ///< loops only
    bool accepts_varargs = false;         ///< true if the macro body refers to `varargs`
    bool accepts_kwargs = false;
};

}  // namespace runnel::jinja
