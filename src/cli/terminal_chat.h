#pragma once

#include "cli/chat_session.h"

namespace runnel {

/// Runs an interactive chat until the input ends. Ctrl-C cancels generation. `images` go with the first message.
void run_terminal_chat(ChatSession& session, std::vector<ImageInput> images);

}  // namespace runnel
