#pragma once

#include <functional>
#include <stop_token>

#include "batch/result_file.h"
#include "service/service.h"

namespace runnel::batch {

/// Runs the requests that have no result, concurrently, until all complete or `stop` is requested. Calls `on_progress`
/// on the calling thread every 100 ms. Throws Error on an I/O error.
void run_requests(const InputFile& requests, ResultFile& results, const Service& service, const std::stop_token& stop,
                  const std::function<void(const ResultCounts&)>& on_progress);

}  // namespace runnel::batch
