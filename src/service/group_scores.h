#pragma once

#include "service/generation_group.h"
#include "service/output_queue.h"

namespace runnel {

/// The prompt logprobs of a GenerationGroup, if requested. A prompt's first choice computes them for all its choices.
class GroupScores {
public:
    explicit GroupScores(const GenerationGroup& group);

    /// Returns null unless this choice scores its prompt.
    std::shared_ptr<PromptScores> get_scores_to_fill(size_t choice_index) const;

    /// Returns the items that are ready to dispatch, with the scores attached to each choice's first item. A choice
    /// whose prompt was cached can run ahead of the scoring choice; its items are deferred to a later call.
    std::list<QueuedOutput> attach_scores(std::list<QueuedOutput> items) noexcept;

private:
    struct PromptState {
        std::shared_ptr<PromptScores> scores;  ///< written by the engine until the first choice's first item
        bool is_scored = false;
        std::list<QueuedOutput> deferred;
    };

    size_t choices_per_prompt_;
    std::vector<PromptState> prompts_;
    std::vector<bool> has_scores_;  ///< one per choice
};

}  // namespace runnel
