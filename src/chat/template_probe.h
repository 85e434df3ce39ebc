#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "chat/chat_format.h"
#include "chat/chat_template.h"

namespace runnel {

/// How a template renders each part of a conversation. A part that makes rendering fail counts as not printed.
struct TemplateTraits {
    TemplateCapabilities capabilities;
    std::string render_error;  ///< set if even a single user message fails to render
    bool prints_calls_with_text = false;
    bool prints_several_calls = false;
    bool puts_calls_first = false;     ///< before the text of the same message
    bool delimits_results = false;     ///< with Delimiters::result_start
    std::string unescaped_characters;  ///< special characters that it does not escape in string arguments
};

/// Renders `messages` and `tools` with a generation prompt and with all reasoning preserved. Throws Error on failure.
using ProbeRenderer = std::function<jinja::Text(const jinja::Value& messages, const jinja::Value& tools)>;

TemplateTraits probe_template(std::string_view source, const Delimiters& delimiters, const ProbeRenderer& render);

}  // namespace runnel
