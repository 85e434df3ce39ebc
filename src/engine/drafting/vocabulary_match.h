#pragma once

#include "formats/metadata.h"

namespace runnel {

/// Throws Error, naming the first difference, unless each ID is the same token in `draft` and `target`. Padding and
/// reserved IDs may differ, because published models of one family assign them differently.
void check_same_vocabulary(const Metadata& draft, const Metadata& target);

}  // namespace runnel
