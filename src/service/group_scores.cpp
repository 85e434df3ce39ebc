#include "service/group_scores.h"

#include "base/request_memory.h"

namespace runnel {

GroupScores::GroupScores(const GenerationGroup& group) : choices_per_prompt_(group.settings.choice_count) {
    if (!group.settings.prompt_logprobs) return;
    for (const TokenPrompt& prompt : group.prompts) {
        // The engine has a second copy until the prefill ends.
        const size_t token_bytes = sizeof(ScoredToken) + *group.settings.prompt_logprobs * sizeof(TokenLogprob);
        charge_memory(2 * prompt.tokens.size() * token_bytes);
        prompts_.push_back({std::make_shared<PromptScores>()});
    }
    has_scores_.resize(group.size());
}

std::shared_ptr<PromptScores> GroupScores::get_scores_to_fill(size_t choice_index) const {
    if (prompts_.empty() || choice_index % choices_per_prompt_ != 0) return nullptr;
    return prompts_[choice_index / choices_per_prompt_].scores;
}

std::list<QueuedOutput> GroupScores::attach_scores(std::list<QueuedOutput> items) noexcept {
    if (prompts_.empty()) return items;
    std::list<QueuedOutput> ready;
    while (!items.empty()) {
        const size_t choice_index = items.front().event.choice_index;
        PromptState& prompt = prompts_[choice_index / choices_per_prompt_];
        if (!has_scores_[choice_index]) items.front().event.prompt_scores = prompt.scores;
        has_scores_[choice_index] = true;
        prompt.is_scored |= choice_index % choices_per_prompt_ == 0;
        prompt.deferred.splice(prompt.deferred.end(), items, items.begin());
        if (prompt.is_scored) ready.splice(ready.end(), prompt.deferred);
    }
    return ready;
}

}  // namespace runnel
