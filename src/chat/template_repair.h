#pragma once

#include <string>
#include <vector>

#include "chat/history.h"
#include "chat/template_probe.h"

namespace runnel {

/// Moves into the content of `messages` exactly those parts that a template with `traits` would drop or corrupt.
void repair_history(std::vector<HistoryMessage>& messages, const jinja::Value& tools, const TemplateTraits& traits,
                    const ChatFormat& format);

/// Replaces the sentinels that `repair_history` inserted. Apply it to the rendered prompt.
jinja::Text restore_sentinels(const jinja::Text& prompt, const Delimiters& delimiters);

/// Returns the defects that `repair_history` works around, as phrases that follow "the chat template".
std::vector<std::string> describe_defects(const TemplateTraits& traits);

}  // namespace runnel
