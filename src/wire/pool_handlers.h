#pragma once

#include "wire/routes.h"

/// Handlers for the routes of a multi-model server that need no loaded model, in llama-server's response formats.
namespace runnel::pool {

PoolHandler handle_health, handle_version, handle_list_models, handle_get_model, handle_tags, handle_ps, handle_load,
    handle_unload;

UnloadedHandler report_metrics, report_plain_metrics, report_props, report_slots, report_adapters, report_details;

}  // namespace runnel::pool
