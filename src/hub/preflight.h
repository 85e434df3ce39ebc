#pragma once

#include "hub/remote.h"
#include "hub/selection.h"

namespace runnel::hub {

/// Throws the Error that loading this safetensors model would throw, if that is detectable without the weights.
void reject_unsupported_model(const Selection& selection, Remote& remote, const TextReader& read_text);

}  // namespace runnel::hub
