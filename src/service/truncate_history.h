#pragma once

#include "service/service.h"

namespace runnel {

/// Drops the oldest turns of a conversation of prompt_tokens until one to two times reserved_tokens are free, or only
/// the system prompt and the last user message remain. A turn that fits is kept regardless if it is the last droppable
/// turn, if half of the context would be unused without it, or if it is longer than reserved_tokens and leaves 1/32 of
/// the context. Returns the number of dropped messages.
size_t truncate_history(const Service& service, int prompt_tokens, int reserved_tokens, ChatRequest& request,
                        const StreamCallbacks& callbacks);

}  // namespace runnel
