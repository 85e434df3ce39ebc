#pragma once

#include "service/service.h"

namespace runnel {

/// A terminal chat. Content goes to stdout; reasoning and timings go to stderr.
class ChatSession {
public:
    /// `system_prompt` may be empty.
    ChatSession(const Service& service, const std::string& system_prompt);

    /// Streams the response to `message` and returns true if a token limit truncated it. A turn that throws or has no
    /// content is not added to the history. The oldest turns are dropped when the context is full.
    bool send_message(Message message, std::stop_token stop = {});

    void clear_history();

private:
    const Service& service_;
    std::vector<Message> messages_;
};

}  // namespace runnel
