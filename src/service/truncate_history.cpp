#include "service/truncate_history.h"

#include <algorithm>
#include <climits>
#include <ranges>

#include "base/arithmetic.h"
#include "base/request_memory.h"

namespace runnel {
namespace {

/// Maps each message to the index of its turn, or to never_dropped. Before the last user message, a turn is a user
/// message and its responses; after it, one round of tool calls and results. The last round is never dropped.
class TurnIndex {
public:
    explicit TurnIndex(const std::vector<Message>& messages) : turn_indices_(messages.size(), never_dropped) {
        const auto find_last = [&messages](Role role) {
            const auto it = std::ranges::find(messages | std::views::reverse, role, &Message::role);
            return it.base() - messages.begin() - 1;
        };
        const auto last_user = find_last(Role::User);
        const auto last_round = std::max(last_user, find_last(Role::Assistant));
        for (ptrdiff_t i = 0; i < last_round; ++i) {
            const Role role = messages[i].role;
            if (role == Role::System || i == last_user) continue;
            if (turn_count_ == 0 || role == (i < last_user ? Role::User : Role::Assistant)) ++turn_count_;
            turn_indices_[i] = turn_count_ - 1;
        }
    }

    int size() const { return turn_count_; }

    std::vector<Message> drop_first_turns(int drop_count, const std::vector<Message>& messages) const {
        std::vector<Message> remaining;
        for (size_t i = 0; i < messages.size(); ++i) {
            if (turn_indices_[i] >= drop_count) remaining.push_back(messages[i]);
        }
        return remaining;
    }

private:
    static constexpr int never_dropped = INT_MAX;

    std::vector<int> turn_indices_;
    int turn_count_ = 0;
};

int64_t estimate_bytes(const std::vector<Message>& messages) {
    size_t bytes = messages.size() * 2 * sizeof(Message);
    for (const Message& message : messages) {
        bytes += message.text.size() + message.reasoning.size();
        for (const ImageInput& image : message.images) bytes += sizeof image + image.url.size();
        for (const ToolCall& call : message.calls) bytes += sizeof call + call.arguments.size();
    }
    return static_cast<int64_t>(bytes);
}

}  // namespace

size_t truncate_history(const Service& service, int prompt_tokens, int reserved_tokens, ChatRequest& request,
                        const StreamCallbacks& callbacks) {
    Conversation& conversation = request.conversation;
    const int64_t context_length = service.get_info().context_length;
    // Dropping multiples of `reserve` tokens makes later requests start at the same turn and hit the prefix cache.
    const int64_t reserve = std::max(reserved_tokens, 1);
    const int64_t max_prompt_tokens = context_length - reserve;
    const int64_t target = prompt_tokens - round_up(std::max<int64_t>(prompt_tokens - max_prompt_tokens, 1), reserve);

    charge_memory(estimate_bytes(conversation.messages));
    const std::vector<Message> messages = std::move(conversation.messages);
    const TurnIndex turns(messages);
    const auto count_remaining_tokens = [&](int drop_count) -> int64_t {
        conversation.messages = turns.drop_first_turns(drop_count, messages);
        try {
            return service.count_tokens(request, callbacks, 0);
        } catch (const ContextExceeded& overflow) {
            return overflow.prompt_tokens;
        }
    };
    const auto is_too_long = [&](int drop_count) { return count_remaining_tokens(drop_count) > target; };
    const int min_count = std::max(turns.size() - service.get_info().context_length, 0);  // a turn has 1 token or more
    const auto counts = std::views::iota(min_count, turns.size());
    int drop_count = min_count + static_cast<int>(std::ranges::partition_point(counts, is_too_long) - counts.begin());
    if (drop_count > 0) {
        const int64_t with_turn = count_remaining_tokens(drop_count - 1);
        const int64_t without_turn = count_remaining_tokens(drop_count);
        const bool is_essential = drop_count == turns.size() || without_turn < context_length / 2;
        const bool is_large = with_turn - without_turn > reserve;
        const int64_t min_output_tokens = is_essential ? 1 : std::min(reserve, context_length / 32);
        if ((is_essential || is_large) && with_turn + min_output_tokens <= context_length) --drop_count;
    }
    conversation.messages = turns.drop_first_turns(drop_count, messages);
    return messages.size() - conversation.messages.size();
}

}  // namespace runnel
