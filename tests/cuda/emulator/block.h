#pragma once

// Runs one block of a kernel on the host. Each thread is a fiber that yields at barriers and warp instructions.

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string_view>

namespace emulator {

constexpr int lane_count = 32;

/// One lane's input registers for a warp-wide instruction, which the instruction overwrites with its results.
using Operands = std::array<uint32_t, 10>;
using WarpInstruction = void (*)(std::array<Operands, lane_count>& operands);

struct Index {
    unsigned x = 0;
};

// threadIdx and blockIdx of the running fiber.
extern Index current_thread;
extern Index current_block;

/// Prints `message` and aborts. Called when code violates a rule of CUDA or of Runnel's kernels.
[[noreturn]] void report_violation(std::string_view message);

/// Runs the warps one at a time from barrier to barrier, in ascending order unless `in_reverse` is set, so that a
/// missing barrier produces a wrong result. Shared memory is initialized to NaNs.
void run_block(unsigned index, int thread_count, bool in_reverse, const std::function<void()>& kernel);

Operands execute_in_warp(WarpInstruction instruction, const Operands& operands);
void wait_at_barrier();
void mark_inputs_awaited();
std::byte* get_shared_memory(size_t size);

/// Starts an asynchronous 16-byte copy to shared memory. `shared` holds NaNs until the thread awaits the copy's group.
void start_copy(void* shared, const void* global);
void commit_copies();
void await_copies(int pending_group_count);

}  // namespace emulator
