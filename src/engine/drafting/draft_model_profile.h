#pragma once

#include "engine/drafting/step_costs.h"
#include "engine/loaded_model.h"

namespace runnel {

/// Measurements of a draft model, taken at startup so that no request pays for them.
struct DraftModelProfile {
    /// True if the model drafts about as well from the target's KV cache as from its own, as a copy of the target does.
    bool shares_kv_cache = false;
    double top1_agreement = 0;     ///< the fraction of positions where both models have the same top token
    double seconds_per_token = 0;  ///< prefill time
    StepCosts decode_costs;        ///< time per draft token, by sequence count
};

/// Runs the target and the draft model on a short text, and warns if they agree on at most 10% of the tokens.
DraftModelProfile profile_draft_model(LoadedModel& model, const LogSink& log);

}  // namespace runnel
